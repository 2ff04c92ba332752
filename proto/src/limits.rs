//! The API's limits. `docs/limits.md` states them for users.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A sandbox's key.
pub const KEY_BYTES: usize = 256;
/// A process id or request id.
pub const ID_BYTES: usize = 128;
/// How many labels a sandbox has.
pub const LABELS: usize = 32;
/// A label's name.
pub const LABEL_NAME_BYTES: usize = 63;
/// A label's value, and the note on a token or snapshot.
pub const NOTE_BYTES: usize = 256;
/// A shell script.
pub const SCRIPT_BYTES: usize = 4 * MIB;
/// One argument or `NAME=VALUE` pair: the most that Linux passes to a program.
pub const ARGUMENT_BYTES: usize = 128 * KIB - 1;
/// A command's arguments together, and likewise one set of variables.
pub const ARGUMENTS_BYTES: usize = 512 * KIB;
/// How many variables one set has.
pub const VARIABLES: usize = 1024;
/// A path or a pattern.
pub const PATH_BYTES: usize = 4 * KIB;
/// Input or upload data in one message.
pub const DATA_BYTES: usize = 4 * MIB;
/// The content of a write, and each text of an edit.
pub const CONTENT_BYTES: usize = 16 * MIB;
/// The room for a command's output when the caller names none.
pub const DEFAULT_OUTPUT_BYTES: usize = MIB;
/// The most room that a caller may ask for.
pub const OUTPUT_BYTES: usize = 8 * MIB;
/// Any one message: an edit with both texts at their limit fits.
pub const MESSAGE_BYTES: usize = 2 * CONTENT_BYTES + MIB;
/// The size in which Berth itself streams data.
pub const CHUNK_BYTES: usize = 256 * KIB;
/// How many processes a sandbox keeps in memory, running or ended.
pub const PROCESSES: usize = 1024;
/// How many entries a sandbox's own list of allowed hosts has.
pub const ALLOWED_HOSTS: usize = 256;
/// How many forwarded and preview connections one sandbox has at once.
pub const INWARD_CONNECTIONS: usize = 256;

/// HTTP/2 window of one stream: the most that a stalled reader makes its peer buffer.
pub const STREAM_WINDOW: u32 = MIB as u32;
/// HTTP/2 window of a connection: so large that stalled streams never hold up the others.
pub const CONNECTION_WINDOW: u32 = 1 << 30;
/// HTTP/2 frame size. The default of 16 KiB spends bulk transfers on system calls.
pub const FRAME_BYTES: u32 = CHUNK_BYTES as u32;
