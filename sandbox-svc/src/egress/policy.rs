//! What one sandbox may reach. It is decided here, with no I/O.

use std::net::IpAddr;

use crate::domain::{Destination, Rule, is_public};

const SHOWN_RULES: usize = 12;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Policy {
    /// The operator's rules. Only these can open an address that is not public.
    pub(crate) template: Vec<Rule>,
    /// The tenant's rules for this sandbox, if it has set any. A destination must match both lists.
    pub(crate) narrowed: Option<Vec<Rule>>,
}

impl Policy {
    /// Whether the rules allow a destination. This is asked before any lookup, so that a name which is
    /// not allowed cannot carry data out through DNS.
    pub(super) fn admits(&self, destination: &Destination) -> bool {
        [&self.template]
            .into_iter()
            .chain(&self.narrowed)
            .all(|rules| rules.iter().any(|rule| rule.matches(destination)))
    }

    /// Whether the rules allow a name on some port, so that a lookup of it is to be answered.
    pub(super) fn admits_name(&self, name: &str) -> bool {
        [&self.template]
            .into_iter()
            .chain(&self.narrowed)
            .all(|rules| rules.iter().any(|rule| rule.covers_name(name)))
    }

    /// Whether an address may be reached. This is asked of the very address that is then connected to.
    pub(super) fn admits_address(&self, address: IpAddr, port: u16) -> bool {
        is_public(address) || self.template.iter().any(|rule| rule.opens(address, port))
    }

    /// Says what the sandbox may reach. The text follows "Berth blocked the connection to HOST:".
    pub(super) fn explain(&self) -> String {
        let rules = self.narrowed.as_ref().unwrap_or(&self.template);
        let shown: Vec<_> = rules.iter().take(SHOWN_RULES).map(Rule::to_string).collect();
        match rules.len() {
            0 => "this sandbox may reach no host".into(),
            1..=SHOWN_RULES => format!("this sandbox may reach only {}", shown.join(", ")),
            count => {
                format!("this sandbox may reach only {} and {} more", shown.join(", "), count - SHOWN_RULES)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::domain::Host;

    fn rules(list: &str) -> Vec<Rule> {
        list.split_whitespace().map(|text| Rule::try_from(text.to_owned()).unwrap()).collect()
    }

    fn policy(list: &str) -> Policy {
        Policy { template: rules(list), narrowed: None }
    }

    /// As the proxy decides for an address that is written out, or for a name before its lookup.
    fn reaches(policy: &Policy, text: &str) -> bool {
        Destination::parse(text, 443).is_some_and(|destination| match destination.host {
            Host::Address(address) => {
                policy.admits(&destination) && policy.admits_address(address, destination.port)
            }
            Host::Name(_) => policy.admits(&destination),
        })
    }

    #[test]
    fn names_wildcards_and_ports() {
        let policy = policy("pypi.org *.example.com bücher.test:8000-8002 db.test:*");
        let yes = "pypi.org PyPI.org.:80 a.example.com a.b.example.com xn--bcher-kva.test:8002 db.test:1";
        let no = "pypi.org:22 a.pypi.org pypi.org.evil.test evilpypi.org example.com aexample.com .example.com \
            bücher.test bücher.test:8003 db.test:0 pypi.org@evil.test evil.test#.example.com pypi.org..";
        yes.split_whitespace().for_each(|host| assert!(reaches(&policy, host), "{host}"));
        no.split_whitespace().for_each(|host| assert!(!reaches(&policy, host), "{host}"));
    }

    #[test]
    fn special_addresses_are_refused_in_every_spelling() {
        let everything = policy("*:* 0.0.0.0/0:* [::/0]:*");
        let special = "127.0.0.1 127.1 0177.0.0.1 0x7f.1 0x7f000001 2130706433 127.0.0.1. %31%32%37.0.0.1 １２７。０。０。１ 0 0.0.0.0 \
            10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254 0xa9fea9fe 100.100.100.200 168.63.129.16 192.0.0.192 \
            198.18.0.1 224.0.0.1 255.255.255.255 [::] [::1] [0:0:0:0:0:0:0:1] [::ffff:127.0.0.1] [::ffff:a9fe:a9fe] [::10.0.0.1] \
            [::ffff:0:10.0.0.1] [64:ff9b::a00:1] [64:ff9b:1::1] [2002:7f00:1::] [2001::1] [2600::5efe:10.0.0.1] [fe80::1] \
            [fe80::1%25eth0] [fec0::1] [fd00:ec2::254] [ff02::1]";
        special.split_whitespace().for_each(|host| assert!(!reaches(&everything, host), "{host}"));
        let public = "1.1.1.1 172.15.255.255 172.32.0.0 100.128.0.0 223.255.255.255 [2606:4700::1111] [::ffff:8.8.8.8] [64:ff9b::808:808]";
        public.split_whitespace().for_each(|host| assert!(reaches(&everything, host), "{host}"));
    }

    #[test]
    fn only_the_operator_opens_a_special_address_and_only_that_one() {
        let mut policy = policy("* 127.0.0.1:8080 10.1.0.0/16:5432 [fd00::/8]:80 ::1");
        let yes = "127.0.0.1:8080 0x7f.1:8080 [::ffff:127.0.0.1]:8080 10.1.2.3:5432 [fd00::9]:80 [::1]";
        let no = "127.0.0.1:8081 127.0.0.1 127.0.0.2:8080 0.0.0.0:8080 10.2.0.1:5432 [fd00::9] [64:ff9b::7f00:1]:8080";
        yes.split_whitespace().for_each(|host| assert!(reaches(&policy, host), "{host}"));
        no.split_whitespace().for_each(|host| assert!(!reaches(&policy, host), "{host}"));
        policy.narrowed = Some(rules("169.254.169.254 pypi.org"));
        assert_eq!(
            ["169.254.169.254", "127.0.0.1:8080", "pypi.org"].map(|host| reaches(&policy, host)),
            [false, false, true]
        );
    }

    #[test]
    fn a_mistaken_rule_is_refused() {
        for text in [
            "",
            "https://pypi.org",
            "pypi.org/simple",
            "*pypi.org",
            "a.*.org",
            "a.org:0",
            "a.org:9-1",
            "a.org:",
            "010.0.0.1",
            "10.0.0.0/33",
            "a b",
        ] {
            assert!(Rule::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    fn any_rule() -> impl Strategy<Value = String> {
        (r"\*|(\*\.)?([ab]\.)?[ab]\.test|10\.0\.0\.[01](/(8|31))?", "(:(80|443|79-81|80-443|81-444|\\*))?")
            .prop_map(|(host, ports)| host + &ports)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn every_spelling_of_an_address_gets_one_verdict(first in prop_oneof![any::<u8>(), Just(10), Just(127), Just(169), Just(172), Just(192)], rest: [u8; 3]) {
            let address = Ipv4Addr::new(first, rest[0], rest[1], rest[2]);
            let everything = policy("*");
            let bits = address.to_bits();
            let verdict = reaches(&everything, &address.to_string());
            prop_assert!(!(verdict && (address.is_private() || address.is_loopback() || address.is_link_local() || address.is_multicast())));
            let nat64 = Ipv6Addr::from_bits(0x64_ff9b << 96 | u128::from(bits));
            let spellings = [format!("{bits}"), format!("{bits:#x}"), format!("0{bits:o}"), format!("{first}.{}", bits & 0xff_ffff), format!("[{}]", address.to_ipv6_mapped()), format!("[{nat64}]")];
            for spelling in spellings {
                prop_assert_eq!(reaches(&everything, &spelling), verdict, "{}", spelling);
            }
        }

        #[test]
        fn a_rule_within_others_matches_nothing_more(narrow in any_rule(), wide in prop::collection::vec(any_rule(), 1..4)) {
            let narrow = rules(&narrow).remove(0);
            let wide = rules(&wide.join(" "));
            prop_assert!(narrow.is_within(std::slice::from_ref(&narrow)));
            for host in ["a.test", "b.test", "a.a.test", "c.b.a.test", "c.test", "10.0.0.0", "10.0.0.1", "10.9.9.9"].into_iter().filter(|_| narrow.is_within(&wide)) {
                for port in [1, 79, 80, 81, 82, 443, 444, 445] {
                    let destination = Destination::new(host, port).unwrap();
                    prop_assert!(!narrow.matches(&destination) || wide.iter().any(|rule| rule.matches(&destination)));
                }
            }
        }

        #[test]
        fn a_name_is_never_an_address_to_the_resolver(text in "[0-9a-fx.%]{1,12}|\\PC{0,12}") {
            if let Some(Destination { host: Host::Name(name), .. }) = Destination::new(&text, 1) {
                let last = name.rsplit('.').next().unwrap();
                prop_assert!(!last.bytes().all(|byte| byte.is_ascii_digit()) && name.is_ascii(), "{}", name);
            }
        }
    }
}
