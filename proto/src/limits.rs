//! The API's limits. `docs/limits.md` states them for users.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The longest key of a sandbox.
pub const KEY_BYTES: usize = 256;
/// The longest process id or request id.
pub const ID_BYTES: usize = 128;
/// The most labels that a sandbox may have.
pub const LABELS: usize = 32;
/// The longest name of a label.
pub const LABEL_NAME_BYTES: usize = 63;
/// The longest value of a label, and the longest note on a token or snapshot.
pub const NOTE_BYTES: usize = 256;
/// The longest shell script.
pub const SCRIPT_BYTES: usize = 4 * MIB;
/// The longest argument or `NAME=VALUE` pair, which is the most that Linux passes to a program.
pub const ARGUMENT_BYTES: usize = 128 * KIB - 1;
/// The largest total size of a command's arguments. Linux usually takes 2 MiB of arguments and variables together.
pub const ARGUMENTS_BYTES: usize = 1280 * KIB;
/// The most arguments. Linux takes fewer, since it counts a pointer for each.
pub const ARGUMENTS: usize = 512 * KIB;
/// The largest total size of one set of variables.
pub const ENVIRONMENT_BYTES: usize = 512 * KIB;
/// The most variables that one set may have.
pub const VARIABLES: usize = 1024;
/// The longest path or pattern.
pub const PATH_BYTES: usize = 4 * KIB;
/// The most input or upload data in one message.
pub const DATA_BYTES: usize = 4 * MIB;
/// The largest content of a write, and the largest of each text of an edit.
pub const CONTENT_BYTES: usize = 16 * MIB;
/// The room for a command's output when the caller names none.
pub const DEFAULT_OUTPUT_BYTES: usize = MIB;
/// The most room that a caller may ask for.
pub const OUTPUT_BYTES: usize = 8 * MIB;
/// The largest message. An edit with both texts at their limit fits in it.
pub const MESSAGE_BYTES: usize = 2 * CONTENT_BYTES + MIB;
/// The size in which Berth itself streams data.
pub const CHUNK_BYTES: usize = 256 * KIB;
/// The most results that a cell keeps.
pub const CELL_RESULTS: usize = 1000;
/// The most that those results take together.
pub const CELL_RESULT_BYTES: usize = 8 * MIB;
/// The longest message of a cell's error.
pub const CELL_ERROR_BYTES: usize = 4 * MIB;
/// How many of the interpreter's contexts a sandbox remembers.
pub const CONTEXTS: usize = 256;
/// The longest note on a process.
pub const PROCESS_NOTE_BYTES: usize = 2 * KIB;
/// The most watches that a sandbox may have at once.
pub const WATCHES: usize = 32;
/// How many of its latest changes a watch keeps.
pub const WATCH_CHANGES: usize = 4096;
/// The most folders that one watch covers.
pub const WATCHED_FOLDERS: usize = 16_384;
/// How many processes a sandbox keeps in memory, running or ended.
pub const PROCESSES: usize = 1024;
/// The most entries in a sandbox's own list of allowed hosts.
pub const ALLOWED_HOSTS: usize = 256;
/// The most forwarded and preview connections that one sandbox may have at once.
pub const INWARD_CONNECTIONS: usize = 256;

/// The HTTP/2 window of one stream, which is the most that a stalled reader makes its peer buffer.
pub const STREAM_WINDOW: u32 = MIB as u32;
/// The HTTP/2 window of a connection. It is so large that stalled streams never hold up the others.
pub const CONNECTION_WINDOW: u32 = 1 << 30;
/// The HTTP/2 frame size. With the default of 16 KiB, bulk transfers spend their time in system calls.
pub const FRAME_BYTES: u32 = CHUNK_BYTES as u32;
/// The most copies that one fork makes.
pub const FORKS: usize = 256;
