//! The process tree, as `/proc` shows it.

use std::{collections::HashMap, fs};

use rustix::process::{Pid, Signal, kill_process};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub(crate) pid: Pid,
    pub(crate) alive: bool,
    pub(crate) stopped: bool,
    pub(crate) threads: u64,
}

/// Every process, by its parent.
pub(crate) struct Table(HashMap<Pid, Vec<Member>>);

impl Table {
    pub(crate) fn read() -> Self {
        Self::read_while(|| {})
    }

    /// Works like [`Self::read`], and calls `meanwhile` after every few processes.
    pub(crate) fn read_while(meanwhile: impl Fn()) -> Self {
        let mut children: HashMap<Pid, Vec<Member>> = HashMap::new();
        for (index, pid) in pids().enumerate() {
            if index % 8 == 0 {
                meanwhile();
            }
            let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
            if let Some((parent, member)) = parse(pid, &stat) {
                children.entry(parent).or_default().push(member);
            }
        }
        Self(children)
    }

    pub(crate) fn children(&self, parent: Pid) -> Vec<Pid> {
        self.0.get(&parent).into_iter().flatten().map(|child| child.pid).collect()
    }

    /// Takes the descendants of `root` out of the table, parents first.
    pub(crate) fn below(&mut self, root: Pid) -> Vec<Member> {
        let mut found = self.0.remove(&root).unwrap_or_default();
        let mut visited = 0;
        while let Some(member) = found.get(visited) {
            found.extend(self.0.remove(&member.pid).unwrap_or_default());
            visited += 1;
        }
        found
    }
}

pub(crate) fn kill(members: &[Member]) {
    for member in members {
        let _ = kill_process(member.pid, Signal::KILL);
    }
}

pub(crate) fn parent_of(pid: Pid) -> Option<Pid> {
    Some(parse(pid, &fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?)?.0)
}

pub(crate) fn pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn parse(pid: Pid, stat: &[u8]) -> Option<(Pid, Member)> {
    // A process chooses its own name, which may hold anything, so fields count from the last `)`.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = str::from_utf8(after_name).ok()?.split_ascii_whitespace();
    let state = fields.next()?;
    let parent = Pid::from_raw(fields.next()?.parse().ok().filter(|&parent| parent > 0)?)?;
    let threads = fields.nth(15)?.parse().ok()?;
    // A process whose first thread has exited shows as a zombie while its others run.
    let alive = !matches!(state, "Z" | "X") || threads > 1;
    Some((parent, Member { pid, alive, stopped: matches!(state, "T" | "t"), threads }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_a_parent_or_a_death() {
        let pid = |number| Pid::from_raw(number).unwrap();
        let rest = "7 7 0 -1 4194304 90 0 0 0 0 0 0 0 20 0";
        let forged = [b"42 (\xff) Z 1 \n) S 7 ".as_slice(), format!("{rest} 1 0 55").as_bytes()].concat();
        assert_eq!(
            parse(pid(42), &forged),
            Some((pid(7), Member { pid: pid(42), alive: true, stopped: false, threads: 1 }))
        );
        assert!(!parse(pid(42), format!("42 (a) Z 7 {rest} 1 0").as_bytes()).unwrap().1.alive);
        assert!(parse(pid(42), format!("42 (a) Z 7 {rest} 3 0").as_bytes()).unwrap().1.alive);
    }
}
