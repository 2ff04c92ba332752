//! Typed errors: a [`Reason`] inside the standard `google.rpc.Status` details.

use std::time::Duration;

use prost::Message;
use prost_types::Any;
use tonic::{Code, Status};
use tonic_types::pb::RetryInfo;

use crate::v1::{ErrorDetail, Reason};

const DETAIL_TYPE: &str = "type.googleapis.com/berth.v1.ErrorDetail";
const RETRY_TYPE: &str = "type.googleapis.com/google.rpc.RetryInfo";

/// A status travels in headers, twice and escaped, and some clients refuse over 8 KiB of those.
const MESSAGE_BYTES: usize = 1200;

/// Makes the status for `reason`, with the code that `errors.proto` promises.
pub fn error(reason: Reason, message: impl Into<String>) -> Status {
    error_with_hint(reason, message, None)
}

/// Like [`error`], and says how long to wait before trying again.
pub fn error_with_hint(reason: Reason, message: impl Into<String>, wait: Option<Duration>) -> Status {
    status(ErrorDetail { reason: reason.into(), ..Default::default() }, message.into(), wait)
}

/// [`Reason::SandboxNotFound`], for a sandbox that was there and is gone.
pub fn destroyed(message: impl Into<String>) -> Status {
    let detail =
        ErrorDetail { reason: Reason::SandboxNotFound.into(), destroyed: true, ..Default::default() };
    status(detail, message.into(), None)
}

/// [`Reason::Unauthenticated`], for a token that ended because its tenant was removed.
pub fn tenant_removed(tenant_id: &str, message: impl Into<String>) -> Status {
    let reason = Reason::Unauthenticated.into();
    let detail = ErrorDetail { reason, removed_tenant_id: tenant_id.into(), ..Default::default() };
    status(detail, message.into(), None)
}

fn status(detail: ErrorDetail, message: String, wait: Option<Duration>) -> Status {
    let (code, message) = (code_of(detail.reason()), shorten_message(message));
    let mut details = vec![Any { type_url: DETAIL_TYPE.into(), value: detail.encode_to_vec() }];
    details.extend(wait.map(|wait| Any {
        type_url: RETRY_TYPE.into(),
        value: RetryInfo { retry_delay: wait.try_into().ok() }.encode_to_vec(),
    }));
    let details = tonic_types::Status { code: code.into(), message: message.clone(), details };
    Status::with_details(code, message, details.encode_to_vec().into())
}

/// The reason that `status` carries. One made by the transport has none.
pub fn reason_of(status: &Status) -> Option<Reason> {
    Some(detail::<ErrorDetail>(status, DETAIL_TYPE)?.reason())
}

/// Whether [`destroyed`] made `status`.
pub fn says_destroyed(status: &Status) -> bool {
    detail::<ErrorDetail>(status, DETAIL_TYPE).is_some_and(|detail| detail.destroyed)
}

/// The tenant's id, if [`tenant_removed`] made `status`.
pub fn removed_tenant_of(status: &Status) -> Option<String> {
    let id = detail::<ErrorDetail>(status, DETAIL_TYPE)?.removed_tenant_id;
    (!id.is_empty()).then_some(id)
}

/// How long `status` says to wait before trying again.
pub fn retry_hint(status: &Status) -> Option<Duration> {
    detail::<RetryInfo>(status, RETRY_TYPE)?.retry_delay?.try_into().ok()
}

fn detail<T: Message + Default>(status: &Status, type_url: &str) -> Option<T> {
    let details = tonic_types::Status::decode(status.details()).ok()?.details;
    T::decode(details.iter().find(|any| any.type_url == type_url)?.value.as_slice()).ok()
}

/// Makes a message fit in a status. It cuts the middle, since the remedy comes last.
pub fn shorten_message(message: String) -> String {
    if message.len() <= MESSAGE_BYTES {
        return message;
    }
    let head = message.floor_char_boundary(MESSAGE_BYTES / 2);
    let tail = message.ceil_char_boundary(message.len() - MESSAGE_BYTES / 2 + 3);
    format!("{}...{}", &message[..head], &message[tail..])
}

fn code_of(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        Unspecified | OutcomeUnknown => Code::Unknown,
        Internal => Code::Internal,
        Unavailable | RuntimeUnavailable => Code::Unavailable,
        Unauthenticated => Code::Unauthenticated,
        InvalidArgument | TooLarge | InvalidKey | InvalidPath | InvalidPattern | InvalidArchive => {
            Code::InvalidArgument
        }
        IdReused | SandboxExists => Code::AlreadyExists,
        Forbidden => Code::PermissionDenied,
        SnapshotDamaged | StorageLost => Code::DataLoss,
        Unsupported => Code::Unimplemented,
        SandboxNotFound | TemplateNotFound | ProcessNotFound | ProgramNotFound | FileNotFound
        | TenantNotFound | TokenNotFound | SnapshotNotFound | ThreadNotFound | WatchNotFound => {
            Code::NotFound
        }
        TemplateMismatch | ImageNotFound | SandboxFailed | ProgramNotExecutable | StdinClosed
        | ProcessEnded | NotADirectory | IsADirectory | NotAFile | FilePermissionDenied | NotText
        | NoMatch | ManyMatches | FileIo | TenantNotEmpty | PortClosed | ThreadBusy | ImageNotAllowed
        | UserNotAllowed => Code::FailedPrecondition,
        SandboxStopped | FileChanged => Code::Aborted,
        SandboxBusy | DiskFull | RateLimited | QuotaExceeded | HostFull | DataFolderFull => {
            Code::ResourceExhausted
        }
        OffsetPastEnd => Code::OutOfRange,
    }
}

#[cfg(test)]
mod tests {
    use prost_types::FileDescriptorSet;

    use super::*;

    #[test]
    fn a_reason_survives_the_wire_and_a_long_message_keeps_its_remedy() {
        let status = error(Reason::DiskFull, format!("{} delete some files", "漢".repeat(5000)));
        assert_eq!(reason_of(&status), Some(Reason::DiskFull));
        assert!(status.message().len() <= MESSAGE_BYTES);
        assert!(status.message().ends_with("delete some files"));
        assert_eq!(reason_of(&Status::unavailable("cut")), None);
    }

    #[test]
    fn each_reason_has_the_code_that_its_comment_names() {
        let proto = include_str!("../berth/v1/errors.proto");
        let lines: Vec<&str> = proto.lines().map(str::trim).collect();
        let mut checked = 0;
        for pair in lines.windows(2) {
            let name = pair[1].split(' ').next().unwrap();
            let Some(reason) = Reason::from_str_name(name).filter(|r| *r != Reason::Unspecified) else {
                continue;
            };
            let stated = pair[0][3..].split(':').next().unwrap().replace('_', "");
            assert_eq!(format!("{:?}", code_of(reason)).to_uppercase(), stated, "{name}");
            checked += 1;
        }
        assert_eq!(checked, proto.matches("  REASON_").count() - 1);
    }

    #[test]
    fn every_message_field_value_and_method_has_a_comment() {
        let set = FileDescriptorSet::decode(&*[crate::DESCRIPTOR_SET, crate::AGENT_DESCRIPTOR_SET].concat())
            .unwrap();
        let mut checked = 0;
        for file in set.file.iter().filter(|file| file.package() == "berth.v1") {
            for place in &file.source_code_info.as_ref().unwrap().location {
                // Tags of messages, enums and services, and of the members of each.
                if matches!(place.path[..], [4..=6, _] | [4..=6, _, 2, _]) {
                    let line = place.span[0] + 1;
                    assert!(place.leading_comments.is_some(), "{}:{line}", file.name());
                    checked += 1;
                }
            }
        }
        assert!(checked > 200);
    }
}
