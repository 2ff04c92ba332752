//! What a set of descriptors promises to the programs that are built from it.

use std::collections::BTreeMap;

use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorSet, ServiceDescriptorProto};

/// Each promise of `old` that `new` does not keep. Additions break none.
pub(crate) fn breaks(old: &FileDescriptorSet, new: &FileDescriptorSet) -> Vec<String> {
    let new = Promises::of(new).0;
    let broken = |(item, was): (String, String)| match new.get(&item) {
        None => Some(format!("{item} is removed or renamed")),
        Some(now) => (*now != was).then(|| format!("{item} was `{was}`, and is `{now}`")),
    };
    Promises::of(old).0.into_iter().filter_map(broken).collect()
}

/// From an item's full name to all that must stay true of it.
#[derive(Default)]
struct Promises(BTreeMap<String, String>);

impl Promises {
    fn of(set: &FileDescriptorSet) -> Self {
        let mut all = Self::default();
        for file in &set.file {
            file.message_type.iter().for_each(|message| all.message(file.package(), message));
            file.enum_type.iter().for_each(|values| all.values(file.package(), values));
            file.service.iter().for_each(|service| all.service(file.package(), service));
        }
        all
    }

    fn add(&mut self, scope: &str, name: &str, promise: impl Into<String>) -> String {
        let name = format!("{scope}.{name}");
        self.0.insert(name.clone(), promise.into());
        name
    }

    fn message(&mut self, scope: &str, message: &DescriptorProto) {
        let is_map = message.options.as_ref().is_some_and(|options| options.map_entry());
        let scope = self.add(scope, message.name(), if is_map { "map" } else { "message" });
        for field in &message.field {
            let label = match field.oneof_index {
                _ if field.proto3_optional() => "optional".into(),
                Some(index) => format!("in oneof {}", message.oneof_decl[index as usize].name()),
                None => format!("{:?}", field.label()).replace("Optional", "single").to_lowercase(),
            };
            let kind =
                field.type_name.clone().unwrap_or_else(|| format!("{:?}", field.r#type()).to_lowercase());
            self.add(
                &scope,
                field.name(),
                format!("{label} {kind} {} = {}", field.json_name(), field.number()),
            );
        }
        message.nested_type.iter().for_each(|nested| self.message(&scope, nested));
        message.enum_type.iter().for_each(|values| self.values(&scope, values));
    }

    fn values(&mut self, scope: &str, values: &EnumDescriptorProto) {
        let scope = self.add(scope, values.name(), "enum");
        for value in &values.value {
            self.add(&scope, value.name(), value.number().to_string());
        }
    }

    fn service(&mut self, scope: &str, service: &ServiceDescriptorProto) {
        let scope = self.add(scope, service.name(), "service");
        let side = |streams, kind| format!("({}{kind})", if streams { "stream " } else { "" });
        for method in &service.method {
            let input = side(method.client_streaming(), method.input_type());
            let output = side(method.server_streaming(), method.output_type());
            self.add(&scope, method.name(), format!("{input} returns {output}"));
        }
    }
}
