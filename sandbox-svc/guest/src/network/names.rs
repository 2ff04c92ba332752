//! The addresses that stand for allowed names inside the sandbox. Only the service knows the real ones.

use std::{collections::VecDeque, net::Ipv4Addr};

/// The addresses come from 198.18.0.0/15, which is reserved for tests and leads to no host.
const FIRST: u32 = Ipv4Addr::new(198, 18, 1, 0).to_bits();
const COUNT: u32 = (1 << 17) - 512;
const REMEMBERED: usize = 4096;

/// The names that were looked up last, the latest at the back.
#[derive(Default)]
pub(super) struct Names {
    known: VecDeque<(String, Ipv4Addr)>,
    given: u32,
}

impl Names {
    pub(super) fn address_for(&mut self, name: &str) -> Ipv4Addr {
        let index = self.known.iter().position(|(known, _)| known == name);
        let entry = index
            .and_then(|index| self.known.remove(index))
            .unwrap_or_else(|| (name.into(), self.next_free()));
        if self.known.len() == REMEMBERED {
            self.known.pop_front();
        }
        let address = entry.1;
        self.known.push_back(entry);
        address
    }

    pub(super) fn name_of(&self, address: Ipv4Addr) -> Option<&str> {
        self.known.iter().rev().find(|(_, known)| *known == address).map(|(name, _)| name.as_str())
    }

    fn next_free(&mut self) -> Ipv4Addr {
        loop {
            self.given = (self.given + 1) % COUNT;
            let address = Ipv4Addr::from_bits(FIRST + self.given);
            if self.name_of(address).is_none() {
                return address;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_in_use_keeps_its_address_and_a_forgotten_address_stands_for_no_other() {
        let mut names = Names::default();
        let (kept, forgotten) = (names.address_for("kept.test"), names.address_for("old.test"));
        for index in 0..REMEMBERED {
            names.address_for(&format!("{index}.test"));
            if index % 1000 == 0 {
                assert_eq!(names.address_for("kept.test"), kept);
            }
        }
        assert_eq!((names.name_of(kept), names.name_of(forgotten)), (Some("kept.test"), None));
    }
}
