//! The states of a sandbox. [`super::transition`] says which changes between them are legal.

use berth_proto::v1::SandboxState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Creating,
    Running,
    Paused,
    Stopping,
    Stopped,
    Starting,
    Restoring,
    Destroying,
}

impl State {
    pub(crate) const ALL: [Self; 8] = [
        Self::Creating,
        Self::Running,
        Self::Paused,
        Self::Stopping,
        Self::Stopped,
        Self::Starting,
        Self::Restoring,
        Self::Destroying,
    ];

    /// The state's name. The database and the metrics hold these names, so they must never change.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopping => "stopping",
            Self::Stopped => "stopped",
            Self::Starting => "starting",
            Self::Restoring => "restoring",
            Self::Destroying => "destroying",
        }
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }

    /// The same state in the public API.
    pub(crate) fn public(self) -> SandboxState {
        match self {
            Self::Creating => SandboxState::Creating,
            Self::Running => SandboxState::Running,
            Self::Paused => SandboxState::Paused,
            Self::Stopping => SandboxState::Stopping,
            Self::Stopped => SandboxState::Stopped,
            Self::Starting => SandboxState::Starting,
            Self::Restoring => SandboxState::Restoring,
            Self::Destroying => SandboxState::Destroying,
        }
    }

    /// Whether the sandbox can stay in this state, because no change is half done.
    pub(crate) fn is_settled(self) -> bool {
        matches!(self, Self::Running | Self::Paused | Self::Stopped)
    }
}
