//! What the catalog stores about a table: everything that does not depend on its files.

use std::sync::Arc;

use arrow::datatypes::{Field, Fields};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::CreateExternalTable;
use serde::{Deserialize, Serialize};

use crate::formats::{Format, Kind, Options};
use crate::store::StoreOptions;
use crate::wire::{self, File};
use crate::{columns, location, types};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableDefinition {
    pub(crate) locations: Vec<String>,
    /// Absent when the names of the files decide.
    pub(crate) kind: Option<Kind>,
    pub(crate) options: Options,
    #[serde(default, skip_serializing_if = "StoreOptions::is_empty")]
    pub(crate) store: StoreOptions,
    /// The declared columns, if any, as an Arrow schema.
    pub(crate) columns: Vec<u8>,
    pub(crate) partitioned_by: Vec<String>,
}

impl TableDefinition {
    pub fn from_statement(statement: &CreateExternalTable) -> Result<Self> {
        let unsupported = [
            (statement.temporary, "TEMPORARY"),
            (statement.unbounded, "UNBOUNDED"),
            (!statement.constraints.is_empty(), "PRIMARY KEY or UNIQUE"),
            (!statement.column_defaults.is_empty(), "DEFAULT"),
        ];
        if let Some((_, clause)) = unsupported.iter().find(|(present, _)| *present) {
            return plan_err!("CREATE EXTERNAL TABLE does not support {clause}");
        }
        let kind = Kind::from_sql(&statement.file_type)?;
        let nullable = |field: &Arc<Field>| Field::new(field.name(), types::plain(field.data_type()), true);
        let locations = statement.locations.iter().map(|path| location::absolute(path)).collect::<Result<Vec<_>>>()?;
        let (store, options) = StoreOptions::split(&statement.options, &locations)?;
        Ok(TableDefinition {
            locations,
            kind: Some(kind),
            options: Options::parse(kind, &options)?,
            store,
            columns: wire::encode_fields(&statement.schema.fields().iter().map(nullable).collect()),
            partitioned_by: statement.table_partition_cols.clone(),
        })
    }

    /// A file, folder or glob, whose format and columns come from the files.
    pub fn from_path(path: &str) -> Result<Self> {
        Ok(TableDefinition {
            locations: vec![location::absolute(path)?],
            kind: None,
            options: Options::default(),
            store: StoreOptions::default(),
            columns: wire::encode_fields(&Fields::empty()),
            partitioned_by: Vec::new(),
        })
    }

    pub(crate) fn declared(&self) -> Result<Fields> {
        wire::decode_fields(&self.columns)
    }

    /// Whether the columns, other than perhaps partition columns, come from the files.
    pub(crate) fn is_inferred(&self) -> Result<bool> {
        Ok(self.declared()?.iter().all(|field| self.partitioned_by.contains(field.name())))
    }

    pub(crate) fn format(&self, files: &[Arc<File>], partitions: &Fields) -> Result<Format> {
        let declared = self.declared()?;
        let places = columns::match_names(&declared, partitions)?;
        let stored = declared.iter().zip(places).filter(|(_, place)| place.is_none());
        let names = stored.map(|(field, _)| field.name().clone()).collect();
        Format::choose(self.kind, &self.options, names, files.iter().map(|file| file.pinned.path.as_str()))
    }
}
