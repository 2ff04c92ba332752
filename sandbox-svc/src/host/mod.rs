//! The machine that the service runs on: its memory, its disks and its files.

mod disk;
mod files;
mod memory;

pub(crate) use self::{
    disk::{Disk, LARGEST_BALLAST, Pressure, is_disk_full},
    files::replace_file,
    memory::{limit_allocator_cache, memory_for_data_in_flight, most_unwritten_bytes, unwritten_bytes},
};
