//! What can go wrong, by cause.

use std::{error::Error as _, time::Duration};

use berth_proto::{may_have_run, reason_of, removed_tenant_of, retry_hint, says_destroyed, v1::Reason};
use tonic::{Code, Status};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. The message names the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    retry_after: Option<Duration>,
    destroyed: bool,
    may_have_run: bool,
    removed_tenant_id: Option<String>,
}

/// Declares [`ErrorKind`] with one variant for each [`Reason`] of the same name.
macro_rules! error_kinds {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The cause of an [`Error`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum ErrorKind {
            /// The client's own settings are wrong.
            Config,
            /// Nothing answered at the service's address.
            Unreachable,
            /// The data given to an upload could not be read.
            Source,
            /// A cause that this client does not know.
            Other,
            $($(#[$doc])* $name,)*
        }

        impl ErrorKind {
            fn of(reason: Reason) -> Self {
                match reason {
                    Reason::Unspecified => Self::Other,
                    $(Reason::$name => Self::$name,)*
                }
            }

            fn reason(self) -> Reason {
                match self {
                    Self::Unreachable => Reason::Unavailable,
                    Self::Config | Self::Source | Self::Other => Reason::Internal,
                    $(Self::$name => Reason::$name,)*
                }
            }
        }
    };
}

error_kinds! {
    /// A fault in Berth.
    Internal,
    /// A transient failure lasted longer than the retries.
    Unavailable,
    /// The token is missing or wrong.
    Unauthenticated,
    /// Part of the request is wrong.
    InvalidArgument,
    /// The request, or its file, is over a limit.
    TooLarge,
    /// The id was used before for something else.
    IdReused,
    /// The change began, but its result was lost.
    OutcomeUnknown,
    /// The service or the guest is older than this feature.
    Unsupported,
    /// The token's role does not allow this.
    Forbidden,
    /// The tenant stayed over its request rate for longer than the client waits.
    RateLimited,
    /// The tenant is at a quota.
    QuotaExceeded,
    /// The host has no room for another sandbox.
    HostFull,
    /// There is no such tenant.
    TenantNotFound,
    /// The tenant still has sandboxes.
    TenantNotEmpty,
    /// There is no such token.
    TokenNotFound,
    /// The disk that holds the service's own data is full, or nearly so.
    DataFolderFull,
    /// The key of a fork has a sandbox already.
    SandboxExists,
    /// There is no such snapshot.
    SnapshotNotFound,
    /// The snapshot's file is missing or has changed.
    SnapshotDamaged,
    /// The sandbox's storage is gone or damaged. Restore a snapshot, or call [`crate::Sandbox::reset`].
    StorageLost,
    /// The key is empty, too long or holds a NUL.
    InvalidKey,
    /// There is no such sandbox.
    SandboxNotFound,
    /// There is no such template.
    TemplateNotFound,
    /// The sandbox was made from another template.
    TemplateMismatch,
    /// The template's image is not on the engine.
    ImageNotFound,
    /// The template does not let a caller choose this image.
    ImageNotAllowed,
    /// The sandbox has no such user, or its template does not let a call name one.
    UserNotAllowed,
    /// The container engine does not answer.
    RuntimeUnavailable,
    /// The sandbox could not be started, or misbehaved.
    SandboxFailed,
    /// The sandbox was stopped or destroyed during the call.
    SandboxStopped,
    /// The sandbox has nothing to spare until other work ends.
    SandboxBusy,
    /// There is no such process.
    ProcessNotFound,
    /// The program is not in the sandbox.
    ProgramNotFound,
    /// The program cannot be run.
    ProgramNotExecutable,
    /// The process takes no more input.
    StdinClosed,
    /// The process has ended.
    ProcessEnded,
    /// Nothing in the sandbox listens on the port, or it reset the connection.
    PortClosed,
    /// Nothing is at the path.
    FileNotFound,
    /// The path, or a part of it, is not a directory.
    NotADirectory,
    /// The path is a directory.
    IsADirectory,
    /// The path is a pipe, socket or device.
    NotAFile,
    /// The sandbox user lacks the right, or the folder is read-only.
    FilePermissionDenied,
    /// The disk, or the sandbox's share of it, is full.
    DiskFull,
    /// The path cannot be used.
    InvalidPath,
    /// The pattern cannot be used.
    InvalidPattern,
    /// The file is not UTF-8 text.
    NotText,
    /// The offset is past the end.
    OffsetPastEnd,
    /// The text to replace is not there.
    NoMatch,
    /// The text to replace occurs more than once.
    ManyMatches,
    /// The tar is malformed or reaches outside its folder.
    InvalidArchive,
    /// The file changed during its download.
    FileChanged,
    /// The sandbox has no such watch, as after a stop.
    WatchNotFound,
    /// The file system failed in some other way.
    FileIo,
    /// There is no such thread that the token may see.
    ThreadNotFound,
    /// The thread is running, or another thread in its sandbox is.
    ThreadBusy,
}

impl Error {
    /// Returns the cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns how long to wait before trying again, if the service thinks that waiting may help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Returns whether the call may have run, in any of its attempts. If so, repeat a command only under
    /// the same id, and look at a file before changing it again.
    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }

    /// For [`ErrorKind::SandboxNotFound`], returns whether the sandbox existed and is gone, perhaps with
    /// part of the call's work done. If not, the key simply has no sandbox.
    pub fn is_destroyed(&self) -> bool {
        self.destroyed
    }

    /// For [`ErrorKind::Unauthenticated`], returns the id of the token's tenant if that has been removed.
    pub fn removed_tenant_id(&self) -> Option<&str> {
        self.removed_tenant_id.as_deref()
    }

    /// Converts the error back to a gRPC status. It is only for Berth's own crates, which pass errors on.
    #[doc(hidden)]
    pub fn to_status(&self) -> Status {
        if self.destroyed {
            return berth_proto::destroyed(&self.message);
        }
        berth_proto::error_with_hint(self.kind.reason(), &self.message, self.retry_after)
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let is_local = matches!(kind, ErrorKind::Config | ErrorKind::Source);
        Self {
            kind,
            message: message.into(),
            retry_after: None,
            destroyed: false,
            may_have_run: !is_local && kind.reason().may_have_run(),
            removed_tenant_id: None,
        }
    }

    /// Marks this error as the end of a call of which an earlier attempt may have run.
    pub(crate) fn with_may_have_run(self) -> Self {
        Self { may_have_run: true, ..self }
    }

    pub(crate) fn malformed(what: &str) -> Self {
        Self::new(ErrorKind::Internal, format!("the service's reply has no {what}"))
    }

    pub(crate) fn cut_short() -> Self {
        Self::new(ErrorKind::Unavailable, "the service ended the stream early; try again")
    }

    pub(crate) fn from_status(status: &Status, url: &str) -> Self {
        if let Some(reason) = reason_of(status) {
            return Self {
                retry_after: retry_hint(status),
                destroyed: says_destroyed(status),
                may_have_run: may_have_run(status),
                removed_tenant_id: removed_tenant_of(status),
                ..Self::new(ErrorKind::of(reason), status.message())
            };
        }
        let causes = || std::iter::successors(status.source(), |&cause| cause.source());
        let cause = causes().last().map_or(status.message().into(), ToString::to_string);
        if let Some(remedy) = tls_remedy(&cause) {
            return Self::new(ErrorKind::Config, format!("TLS with {url} failed ({cause}); {remedy}"));
        }
        if causes().any(|cause| cause.is::<tonic::ConnectError>()) {
            let remedy = "start `berth serve` there, or correct BERTH_URL (for threads, `berth agent serve` and BERTH_AGENT_URL)";
            let message = format!("no Berth service answers at {url} ({cause}); {remedy}");
            return Self::new(ErrorKind::Unreachable, message);
        }
        match status.code() {
            Code::OutOfRange => Self::new(
                ErrorKind::TooLarge,
                format!("{cause}; send less in one call, or upload it as a file"),
            ),
            Code::Unimplemented => Self::new(
                ErrorKind::Unsupported,
                format!("{url} does not offer this call; check BERTH_URL, or upgrade the service"),
            ),
            // A status with no reason was made by the transport, or by a proxy on the way.
            Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal => Self::new(
                ErrorKind::Unavailable,
                format!(
                    "the connection to {url} failed ({cause}); check that a Berth service runs there, and whether it needs https:// or a client certificate"
                ),
            ),
            code => Self::new(ErrorKind::Other, format!("{url} answered {code:?}: {cause}")),
        }
    }
}

/// The TLS library's errors arrive inside I/O errors, whose text is all that is left of them.
fn tls_remedy(cause: &str) -> Option<&'static str> {
    if cause.contains("invalid peer certificate") {
        Some(
            "set BERTH_CA_FILE to the CA that signed the service's certificate, and use a name that the certificate has",
        )
    } else if cause.contains("received fatal alert") {
        Some(
            "set BERTH_CLIENT_CERT_FILE and BERTH_CLIENT_KEY_FILE to a certificate that the service's `client_ca` signed",
        )
    } else if cause.contains("corrupt message") {
        Some("if the service has no TLS, use http://")
    } else {
        None
    }
}
