//! Inputs for an application that has not said what to send it.

use proptest::prelude::*;
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, Value};
use twinlog_client::Codec;
use twinlog_engine::App;

use crate::scenario::Sample;

/// Messages with small values, so that they often meet the same rows.
pub(crate) fn inputs(app: &App) -> Vec<(u32, BoxedStrategy<Sample>)> {
    let codec = Codec::new(app.catalog()).expect("descriptors are generated");
    let types = codec.catalog().inputs.iter().filter_map(|name| codec.input_type(name).ok());
    let strategies = types.map(|descriptor| {
        let sample = move |seed| {
            let message = message(&descriptor, &mut fastrand::Rng::with_seed(seed), 3);
            let (type_name, payload) = (descriptor.full_name().into(), Codec::encode(&message));
            Sample { text: format!("{type_name} {{ {message} }}"), type_name, payload }
        };
        (1, any::<u64>().no_shrink().prop_map(sample).boxed())
    });
    strategies.collect()
}

fn message(descriptor: &MessageDescriptor, random: &mut fastrand::Rng, depth: u32) -> DynamicMessage {
    let mut built = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields().filter(|field| !field.is_map() && depth > 0) {
        let number = random.u8(..8);
        let value = match field.kind() {
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => Value::I32(i32::from(number) - 1),
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => Value::I64(i64::from(number) - 1),
            Kind::Uint32 | Kind::Fixed32 => Value::U32(number.into()),
            Kind::Uint64 | Kind::Fixed64 => Value::U64(number.into()),
            Kind::Float => Value::F32(number.into()),
            Kind::Double => Value::F64(number.into()),
            Kind::Bool => Value::Bool(number < 4),
            Kind::String => Value::String(char::from(b'a' + number).into()),
            Kind::Bytes => Value::Bytes(vec![number].into()),
            Kind::Enum(kind) => {
                Value::EnumNumber(random.choice(kind.values()).map_or(0, |value| value.number()))
            }
            Kind::Message(inner) => Value::Message(message(&inner, random, depth - 1)),
        };
        built.set_field(
            &field,
            if field.is_list() { Value::List(vec![value; random.usize(..3)]) } else { value },
        );
    }
    built
}
