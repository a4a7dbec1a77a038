//! Turns one page's values into an array. The Parquet library does that, for every type and encoding.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, UInt32Array, make_array, new_empty_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Decimal128Type, FieldRef, Int32Type, Int64Type};
use bytes::Bytes;
use datafusion::common::{Result, exec_err};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::basic::{Encoding, Repetition, Type as Physical};
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type, TypePtr};

use super::OneChunk;

/// A dictionary's values. Decimals stay as narrow as they are stored, and only those that are taken are widened.
pub struct Values {
    array: ArrayRef,
    data_type: DataType,
}

impl Values {
    pub fn decode(column: &ColumnDescPtr, field: &FieldRef, plain: Bytes, count: usize) -> Result<Self> {
        let data_type = field.data_type().clone();
        let array = match in_place(column.physical_type(), &data_type) {
            _ if count == 0 => new_empty_array(&data_type),
            Some(stored) => {
                let data = ArrayData::builder(stored).len(count).add_buffer(plain.into()).align_buffers(true);
                make_array(data.build()?)
            }
            None => {
                let (encoding, levels) = (Encoding::PLAIN, Encoding::RLE);
                let page = Page::DataPage {
                    buf: plain,
                    num_values: count as u32,
                    encoding,
                    def_level_encoding: levels,
                    rep_level_encoding: levels,
                    statistics: None,
                };
                match decoder(required(column)?, field, vec![page], count, count)?.next().transpose()? {
                    Some(batch) if batch.num_rows() == count => Arc::clone(batch.column(0)),
                    _ => return exec_err!("the file is corrupt: a dictionary lacks some of its values"),
                }
            }
        };
        Ok(Self { array, data_type })
    }

    pub fn len(&self) -> usize {
        self.array.len()
    }

    pub fn all(&self) -> ArrayRef {
        self.widen(Arc::clone(&self.array))
    }

    pub fn take(&self, places: &UInt32Array) -> Result<ArrayRef> {
        Ok(self.widen(take(&self.array, places, None)?))
    }

    fn widen(&self, array: ArrayRef) -> ArrayRef {
        let wide = match (array.data_type(), &self.data_type) {
            (DataType::Int32, DataType::Decimal128(..)) => array.as_primitive::<Int32Type>().unary(i128::from),
            (DataType::Int64, DataType::Decimal128(..)) => {
                array.as_primitive::<Int64Type>().unary::<_, Decimal128Type>(i128::from)
            }
            _ => return array,
        };
        Arc::new(wide.with_data_type(self.data_type.clone()))
    }
}

/// The type as which a page's bytes can be used where they lie.
fn in_place(physical: Physical, data_type: &DataType) -> Option<DataType> {
    use DataType::*;
    let stored = match (physical, data_type) {
        (Physical::INT32, Decimal128(..)) => Int32,
        (Physical::INT64, Decimal128(..)) => Int64,
        (Physical::INT32, Int32 | Date32) | (Physical::INT64, Int64 | Timestamp(..)) | (Physical::DOUBLE, Float64) => {
            data_type.clone()
        }
        _ => return None,
    };
    cfg!(target_endian = "little").then_some(stored)
}

/// A dictionary holds no NULLs, and so no levels.
fn required(column: &ColumnDescPtr) -> Result<TypePtr> {
    let required = Type::primitive_type_builder(column.name(), column.physical_type())
        .with_repetition(Repetition::REQUIRED)
        .with_logical_type(column.logical_type_ref().cloned())
        .with_converted_type(column.converted_type())
        .with_length(column.type_length())
        .with_precision(column.type_precision())
        .with_scale(column.type_scale());
    Ok(Arc::new(required.build()?))
}

/// Decodes `pages`, which hold `rows`, as a file whose only column is `column`.
pub fn decoder(
    column: TypePtr,
    field: &FieldRef,
    pages: Vec<Page>,
    rows: usize,
    batch_rows: usize,
) -> Result<ParquetRecordBatchReader> {
    let field = field.as_ref().clone().with_name(column.name()).with_nullable(column.is_optional());
    let root = Type::group_type_builder("page").with_fields(vec![column]).build()?;
    let schema = Arc::new(SchemaDescriptor::new(Arc::new(root)));
    let levels = parquet_to_arrow_field_levels(&schema, ProjectionMask::all(), Some(&vec![field].into()))?;
    let metadata = ParquetMetaData::new(FileMetaData::new(1, rows as i64, None, None, schema, None), Vec::new());
    Ok(ParquetRecordBatchReader::try_new_with_row_groups(&levels, &Loose { pages, metadata }, batch_rows, None)?)
}

/// Pages that have been decompressed already.
struct Loose {
    pages: Vec<Page>,
    metadata: ParquetMetaData,
}

impl RowGroups for Loose {
    fn num_rows(&self) -> usize {
        self.metadata.file_metadata().num_rows() as usize
    }

    fn column_chunks(&self, _: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        Ok(Box::new(OneChunk(Some(Box::new(InOrder(self.pages.clone().into_iter()))))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.metadata
    }
}

struct InOrder(std::vec::IntoIter<Page>);

impl Iterator for InOrder {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(Ok)
    }
}

impl PageReader for InOrder {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        Ok(self.0.next())
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        Ok(self.0.as_slice().first().map(|page| PageMetadata {
            num_rows: None,
            num_levels: Some(page.num_values() as usize),
            is_dict: page.is_dictionary_page(),
        }))
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.get_next_page().map(drop)
    }
}
