//! The public API keeps every promise of `berth.v1.binpb`, the descriptors that were last recorded.

mod promises;

use std::{fs, path::Path};

use prost::Message;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorSet, MethodDescriptorProto,
    field_descriptor_proto::{Label, Type},
};

use crate::promises::breaks;

const RECORD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/compatibility/berth.v1.binpb");

/// Both services' files, without comments.
fn current() -> FileDescriptorSet {
    let both = [berth_proto::DESCRIPTOR_SET, berth_proto::AGENT_DESCRIPTOR_SET].concat();
    let mut set = FileDescriptorSet::decode(&both[..]).unwrap();
    set.file.retain(|file| file.package() == "berth.v1");
    set.file.iter_mut().for_each(|file| file.source_code_info = None);
    set.file.sort_by(|one, other| one.name.cmp(&other.name));
    set.file.dedup();
    set
}

fn check(record: &Path, api: &FileDescriptorSet, refresh: bool) -> Result<(), String> {
    let recorded = fs::read(record).ok().and_then(|bytes| FileDescriptorSet::decode(&bytes[..]).ok());
    let recorded = recorded.filter(|set| !set.file.is_empty());
    let broken =
        breaks(&recorded.ok_or(format!("cannot read {}; restore it from git", record.display()))?, api);
    if !broken.is_empty() {
        let list = broken.join("\n  ");
        return Err(format!(
            "these changes break existing clients; undo them, and add new items instead:\n  {list}"
        ));
    }
    if refresh {
        fs::write(record, api.encode_to_vec())
            .map_err(|cause| format!("cannot write the record: {cause}"))?;
    }
    Ok(())
}

#[test]
fn the_api_keeps_its_recorded_promises() {
    let refresh = std::env::var_os("BERTH_RECORD_API").is_some();
    check(RECORD.as_ref(), &current(), refresh).unwrap_or_else(|fault| panic!("{fault}"));
}

fn message<'a>(api: &'a mut FileDescriptorSet, name: &str) -> &'a mut DescriptorProto {
    api.file.iter_mut().flat_map(|file| &mut file.message_type).find(|item| item.name() == name).unwrap()
}

fn field<'a>(api: &'a mut FileDescriptorSet, of: &str, name: &str) -> &'a mut FieldDescriptorProto {
    message(api, of).field.iter_mut().find(|item| item.name() == name).unwrap()
}

fn reasons(api: &mut FileDescriptorSet) -> &mut EnumDescriptorProto {
    api.file.iter_mut().flat_map(|file| &mut file.enum_type).find(|item| item.name() == "Reason").unwrap()
}

/// The first is `Run`.
fn methods(api: &mut FileDescriptorSet) -> &mut Vec<MethodDescriptorProto> {
    let mut services = api.file.iter_mut().flat_map(|file| &mut file.service);
    &mut services.find(|item| item.name() == "ProcessService").unwrap().method
}

#[test]
fn each_kind_of_break_is_named() {
    type Change = fn(&mut FileDescriptorSet);
    let changes: [(&str, Change); 21] = [
        ("Process.id is removed", |api| drop(message(api, "Process").field.remove(0))),
        ("Process.id is removed", |api| field(api, "Process", "id").name = Some("name".into())),
        ("id = 99", |api| field(api, "Process", "id").number = Some(99)),
        ("single bytes", |api| field(api, "Process", "id").set_type(Type::Bytes)),
        ("repeated string", |api| field(api, "Process", "id").set_label(Label::Repeated)),
        ("string ID", |api| field(api, "Process", "id").json_name = Some("ID".into())),
        (".berth.v1.Notice", |api| field(api, "Process", "end").type_name = Some(".berth.v1.Notice".into())),
        ("End.exit_code was `optional", |api| field(api, "End", "exit_code").proto3_optional = None),
        ("Output.gap was `in oneof piece", |api| field(api, "Output", "gap").oneof_index = None),
        ("Output.offset was `single", |api| field(api, "Output", "offset").oneof_index = Some(0)),
        ("in oneof part", |api| message(api, "Output").oneof_decl[0].name = Some("part".into())),
        ("Command.EnvEntry.value", |api| {
            message(api, "Command").nested_type[0].field[1].set_type(Type::Bytes)
        }),
        ("Commit is removed", |api| message(api, "Commit").name = Some("Done".into())),
        ("REASON_INTERNAL is removed", |api| drop(reasons(api).value.remove(1))),
        ("REASON_INTERNAL is removed", |api| reasons(api).value[1].name = Some("REASON_BUG".into())),
        ("REASON_INTERNAL was `1`", |api| reasons(api).value[1].number = Some(999)),
        ("ProcessService.Run is removed", |api| drop(methods(api).remove(0))),
        ("(stream .berth.v1.RunRequest)", |api| methods(api)[0].client_streaming = Some(true)),
        ("(stream .berth.v1.RunResponse)", |api| methods(api)[0].server_streaming = Some(true)),
        ("returns (.berth.v1.End)", |api| methods(api)[0].output_type = Some(".berth.v1.End".into())),
        ("AgentService is removed", |api| api.file.retain(|file| !file.name().ends_with("agents.proto"))),
    ];
    for (words, change) in changes {
        let mut changed = current();
        change(&mut changed);
        let found = breaks(&current(), &changed);
        assert!(found.iter().any(|text| text.contains(words)), "{words:?} is not in {found:?}");
    }
}

#[test]
fn a_refresh_records_additions_and_hides_no_break() {
    let mut grown = current();
    let extra = FieldDescriptorProto {
        name: Some("x".into()),
        number: Some(99),
        ..field(&mut grown, "Output", "gap").clone()
    };
    message(&mut grown, "Output").field.insert(0, extra);
    reasons(&mut grown).value.push(Default::default());
    methods(&mut grown).insert(0, Default::default());
    grown.file.reverse();

    let record = tempfile::NamedTempFile::new().unwrap();
    assert!(check(record.path(), &grown, true).unwrap_err().contains("restore it"));
    fs::write(&record, current().encode_to_vec()).unwrap();
    assert_eq!(check(record.path(), &grown, false), Ok(()));
    assert_eq!(check(record.path(), &current(), false), Ok(()));
    assert_eq!(check(record.path(), &grown, true), Ok(()));
    assert!(check(record.path(), &current(), true).unwrap_err().contains("Output.x is removed"));
    assert_eq!(fs::read(&record).unwrap(), grown.encode_to_vec());
}
