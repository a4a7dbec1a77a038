//! Infers the type of JSON values as they are parsed, with keys in the order in which they first appear.

use std::collections::HashMap;
use std::fmt;

use arrow::datatypes::{DataType, Field, Fields};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// A type that holds all the values seen so far at one place.
#[derive(Default)]
pub enum Shape {
    #[default]
    Null,
    Leaf(DataType),
    List(Box<Shape>),
    Object(Object),
}

#[derive(Default)]
pub struct Object {
    places: HashMap<String, usize>,
    members: Vec<Member>,
    /// How many objects have been seen.
    pub count: usize,
}

struct Member {
    key: String,
    shape: Shape,
    /// The count at the last object that had this key.
    last_seen: usize,
}

impl Object {
    pub fn fields(&self) -> Fields {
        self.members.iter().map(|member| Field::new(&member.key, member.shape.data_type(), true)).collect()
    }
}

impl Shape {
    fn data_type(&self) -> DataType {
        match self {
            Shape::Null => DataType::Null,
            Shape::Leaf(leaf) => leaf.clone(),
            Shape::List(item) => DataType::new_list(item.data_type(), true),
            Shape::Object(object) => DataType::Struct(object.fields()),
        }
    }

    fn add_leaf<E: Error>(&mut self, new: DataType) -> Result<(), E> {
        use DataType::{Float64, Int64, Utf8View};
        *self = Shape::Leaf(match (&*self, new) {
            (Shape::Null, new) => new,
            (Shape::Leaf(old), new) if *old == new => return Ok(()),
            (Shape::Leaf(Int64 | Float64), Int64 | Float64) => Float64,
            (Shape::Leaf(_), _) => Utf8View,
            (Shape::List(_) | Shape::Object(_), _) => return Err(self.conflict("a plain value")),
        });
        Ok(())
    }

    fn conflict<E: Error>(&self, found: &str) -> E {
        let before = match self {
            Shape::Null | Shape::Leaf(_) => "a plain value",
            Shape::List(_) => "an array",
            Shape::Object(_) => "an object",
        };
        E::custom(format!("found {found} where there should be {before}, as in the other rows"))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Shape {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Shape {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        self.add_leaf(DataType::Boolean)
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<(), E> {
        self.add_leaf(DataType::Int64)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        // A double would lose the last digits of so large a number.
        self.add_leaf(if i64::try_from(value).is_ok() { DataType::Int64 } else { DataType::Utf8View })
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<(), E> {
        self.add_leaf(DataType::Float64)
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<(), E> {
        self.add_leaf(DataType::Utf8View)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if let Shape::Null = self {
            *self = Shape::List(Box::default());
        }
        let Shape::List(item) = self else { return Err(self.conflict("an array")) };
        while items.next_element_seed(item.as_mut())?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        if let Shape::Null = self {
            *self = Shape::Object(Object::default());
        }
        let Shape::Object(Object { places, members, count }) = self else { return Err(self.conflict("an object")) };
        *count += 1;
        while let Some(key) = entries.next_key::<String>()? {
            let place = *places.entry(key).or_insert_with_key(|key| {
                members.push(Member { key: key.clone(), shape: Shape::Null, last_seen: 0 });
                members.len() - 1
            });
            let member = &mut members[place];
            if std::mem::replace(&mut member.last_seen, *count) == *count {
                return Err(A::Error::custom(format!("an object has the key \"{:.80}\" twice", member.key)));
            }
            entries.next_value_seed(&mut member.shape)?;
        }
        Ok(())
    }
}
