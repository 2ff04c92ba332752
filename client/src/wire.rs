//! Converts between the wire's types and this crate's.

use std::time::{Duration, SystemTime};

/// Declares an enum with a variant for each value of the wire's enum of the same name.
macro_rules! wire_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        ///
        /// `Display` gives the name in snake case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
            /// A value that is newer than this client.
            Unknown,
        }

        impl $name {
            pub(crate) fn from_wire(value: berth_proto::v1::$name) -> Self {
                match value {
                    berth_proto::v1::$name::Unspecified => Self::Unknown,
                    $(berth_proto::v1::$name::$variant => Self::$variant,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(&$crate::wire::snake_case(&format!("{self:?}")))
            }
        }
    };
}
pub(crate) use wire_enum;

pub(crate) fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        snake.extend((letter.is_uppercase() && !snake.is_empty()).then_some('_'));
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}

/// Converts a duration, saturating so that `Duration::MAX` means a very long time.
pub(crate) fn wire_duration(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}

pub(crate) fn system_time(time: Option<prost_types::Timestamp>) -> Option<SystemTime> {
    time?.try_into().ok()
}

/// Converts a time that the service always sends.
pub(crate) fn required_time(time: Option<prost_types::Timestamp>) -> SystemTime {
    system_time(time).unwrap_or(SystemTime::UNIX_EPOCH)
}

pub(crate) fn unless_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

/// A service from before there were working folders names none.
pub(crate) fn or_workspace(workdir: String) -> String {
    unless_empty(workdir).unwrap_or_else(|| berth_proto::sandbox::WORKSPACE.into())
}

#[cfg(test)]
mod tests {
    use crate::ThreadStatus;

    #[test]
    fn names_print_as_the_python_client_gives_them() {
        assert_eq!(format!("{} {}", ThreadStatus::Running, ThreadStatus::TimedOut), "running timed_out");
    }
}
