//! An entry of an `allow` list, and the destinations that it is about.

use std::{fmt, net::IpAddr, ops::RangeInclusive, str::FromStr};

use berth_proto::guest::LoopbackRule;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const WEB_PORTS: [u16; 2] = [80, 443];
const NAME_BYTES: usize = 253;

/// A host in its canonical spelling, however it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    /// A name in lower-case ASCII, with no final dot.
    Name(String),
    Address(IpAddr),
}

impl Host {
    /// Parses a host as a browser does, so `0x7f.1` and `2130706433` are addresses here, as they are to a
    /// resolver.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let name = match url::Host::parse(text).ok()? {
            url::Host::Ipv4(address) => return Some(Self::Address(address.into())),
            url::Host::Ipv6(address) => return Some(Self::Address(address.to_canonical())),
            url::Host::Domain(name) => name,
        };
        let name = name.strip_suffix('.').unwrap_or(&name);
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        (name.len() <= NAME_BYTES && name.split('.').all(is_label)).then(|| Self::Name(name.into()))
    }

    /// The host as text, with no brackets around an IPv6 address.
    pub(crate) fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Address(address) => address.to_string(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub(crate) host: Host,
    pub(crate) port: u16,
}

impl Destination {
    pub(crate) fn new(host: &str, port: u16) -> Option<Self> {
        Some(Self { host: Host::parse(host)?, port }).filter(|_| port != 0)
    }

    /// Parses `HOST:PORT`, or a bare `HOST`, which gets the default port.
    pub(crate) fn parse(text: &str, default_port: u16) -> Option<Self> {
        let (host, port) = split_port(text);
        let port = match port {
            Some(port) => port.parse().ok()?,
            None => default_port,
        };
        Self::new(host, port)
    }

    /// Whether, inside a sandbox, this destination names the sandbox itself.
    pub(crate) fn is_loopback(&self) -> bool {
        match &self.host {
            Host::Name(name) => name == "localhost" || name.ends_with(".localhost"),
            Host::Address(address) => address.is_loopback() || address.is_unspecified(),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(formatter, "{name}:{}", self.port),
            Host::Address(address) => std::net::SocketAddr::new(*address, self.port).fmt(formatter),
        }
    }
}

/// Splits off the port, if there is one. An IPv6 address with no brackets has no port.
fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains([':', '[']) => (host, Some(port)),
        _ => (text, None),
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Rule {
    text: String,
    hosts: Hosts,
    /// The ports that the rule allows. `None` stands for 80 and 443.
    ports: Option<RangeInclusive<u16>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Hosts {
    All,
    Name(String),
    /// Every name below this one, at any depth, but not the name itself.
    Below(String),
    Range(IpNet),
}

impl Hosts {
    fn parse(text: &str) -> Option<Self> {
        if text == "*" {
            return Some(Self::All);
        }
        let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        if let Ok(range) = IpNet::from_str(bare) {
            return Some(Self::Range(range.trunc()));
        }
        if let Ok(address) = IpAddr::from_str(bare) {
            return Some(Self::Range(address.to_canonical().into()));
        }
        // An address in a looser spelling, such as 010.0.0.1, is refused, since it is rarely the one that
        // was meant.
        let below = text.strip_prefix("*.");
        let Host::Name(name) = Host::parse(below.unwrap_or(text))? else { return None };
        Some(if below.is_some() { Self::Below(name) } else { Self::Name(name) })
    }

    fn contains(&self, other: &Self) -> bool {
        let is_below =
            |name: &str, parent: &str| name.strip_suffix(parent).is_some_and(|start| start.ends_with('.'));
        match (self, other) {
            (Self::All, _) => true,
            (Self::Below(parent), Self::Name(name)) => is_below(name, parent),
            (Self::Below(parent), Self::Below(name)) => name == parent || is_below(name, parent),
            (Self::Range(range), Self::Range(other)) => range.contains(other),
            _ => self == other,
        }
    }
}

impl Rule {
    fn has_port(&self, port: u16) -> bool {
        self.ports.as_ref().map_or(WEB_PORTS.contains(&port), |ports| ports.contains(&port))
    }

    /// Returns the end of the rule's text that names its ports, which is empty for the usual ones.
    pub(crate) fn ports_suffix(&self) -> String {
        split_port(self.text.trim()).1.map(|ports| format!(":{ports}")).unwrap_or_default()
    }

    /// Whether the rule allows this name on some port.
    pub(crate) fn covers_name(&self, name: &str) -> bool {
        self.hosts.contains(&Hosts::Name(name.into()))
    }

    /// Lists the IPv4 loopback addresses and the ports that the rule names, for the guest.
    pub(crate) fn loopback_ranges(&self) -> Vec<LoopbackRule> {
        let Hosts::Range(IpNet::V4(range)) = &self.hosts else { return Vec::new() };
        let ports =
            self.ports.clone().map_or_else(|| WEB_PORTS.map(|port| port..=port).into(), |ports| vec![ports]);
        let describe = |ports: RangeInclusive<u16>| LoopbackRule {
            first_address: range.network().to_bits(),
            last_address: range.broadcast().to_bits(),
            first_port: (*ports.start()).into(),
            last_port: (*ports.end()).into(),
        };
        ports.into_iter().filter(|_| self.names_loopback()).map(describe).collect()
    }

    pub(crate) fn matches(&self, destination: &Destination) -> bool {
        let host = match &destination.host {
            Host::Name(name) => Hosts::Name(name.clone()),
            Host::Address(address) => Hosts::Range((*address).into()),
        };
        self.has_port(destination.port) && self.hosts.contains(&host)
    }

    /// Whether the rule allows this address, which is not public, on purpose. A wildcard or a wide range
    /// does not.
    pub(crate) fn opens(&self, address: IpAddr, port: u16) -> bool {
        let lists = |range: &IpNet| {
            super::address::is_special_range(range) && range.contains(&address.to_canonical())
        };
        self.has_port(port) && matches!(&self.hosts, Hosts::Range(range) if lists(range))
    }

    pub(crate) fn names_loopback(&self) -> bool {
        match &self.hosts {
            Hosts::Range(range) => range.addr().is_loopback(),
            _ => false,
        }
    }

    /// Whether the rules in `wider` together match every destination that this rule matches.
    pub(crate) fn is_within(&self, wider: &[Self]) -> bool {
        let wider: Vec<_> = wider.iter().filter(|rule| rule.hosts.contains(&self.hosts)).collect();
        // Only a few ports need checking. The first port that no wider rule covers is either this rule's
        // first port, or the one after the end of a wider rule's range.
        let ends =
            wider.iter().filter_map(|rule| rule.ports.as_ref()).map(|ports| ports.end().saturating_add(1));
        let boundaries =
            ends.chain([80, 81, 443, 444]).chain(self.ports.as_ref().map(|ports| *ports.start()));
        boundaries
            .filter(|port| self.has_port(*port))
            .all(|port| wider.iter().any(|rule| rule.has_port(port)))
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (hosts, ports) = split_port(text.trim());
        let parsed = match ports {
            Some(ports) => Hosts::parse(hosts).zip(parse_ports(ports).map(Some)),
            None => Hosts::parse(hosts).map(|hosts| (hosts, None)),
        };
        let (hosts, ports) = parsed.ok_or_else(|| {
            let start = format!("{text:.300}");
            format!(
                "{start:?} is not a host to allow; write it with no scheme or path, as \"pypi.org\", \"*.example.com\", \
                 \"db.example.com:5432\" or \"10.1.0.0/16:8000-8100\""
            )
        })?;
        Ok(Self { text: text.trim().into(), hosts, ports })
    }
}

/// Parses `PORT`, `FIRST-LAST` or `*`.
fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    if text == "*" {
        return Some(1..=u16::MAX);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first: u16 = first.parse().ok()?;
    let last: u16 = last.parse().ok()?;
    (first > 0 && first <= last).then_some(first..=last)
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.text
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTS: &[&str] = &[
        "a.test",
        "B.a.test.:8080",
        "bücher.test:1",
        "xn--bcher-kva.test",
        "192.0.2.1:443",
        "0xc0.0.2.1",
        "[2001:db8::1]:80",
        "[::ffff:192.0.2.1]",
    ];
    const WORDS: &[&str] = &[
        ".", ":", "*", "*.", "-", "[", "]", "/", "/0", "%2e", "%", "@", "。", "ß", "\u{ad}", "xn--", "0x",
        "65535", " ",
    ];

    #[test]
    fn a_long_mistake_is_quoted_only_in_part() {
        assert!(Rule::try_from("/".repeat(100_000)).unwrap_err().len() < 500);
    }

    #[test]
    fn fuzz_destinations() {
        berth_fuzz::run(5000, |rng| {
            let sample = rng.pick(HOSTS);
            let text = rng.mutate_text(sample, WORDS);
            let Some(destination) = Destination::parse(&text, 443) else { return false };
            // What is shown, audited and stored names the place that was judged.
            let shown = destination.to_string();
            assert_eq!(Destination::parse(&shown, 1).as_ref(), Some(&destination), "{text:?}");
            assert!(
                shown.len() <= NAME_BYTES + 6 && shown.bytes().all(|byte| byte.is_ascii_graphic()),
                "{text:?}"
            );
            assert!(Rule::try_from(shown).unwrap().matches(&destination), "{text:?}");
            true
        });
    }

    #[test]
    fn fuzz_rules() {
        let samples =
            [HOSTS, &["*", "*:*", "*.a.test:80-8080", "192.0.2.0/24:*", "[2001:db8::/32]:80"]].concat();
        let destinations: Vec<_> = HOSTS.iter().map(|host| Destination::parse(host, 443).unwrap()).collect();
        berth_fuzz::run(5000, |rng| {
            let [narrow, wide] = [(); 2].map(|()| {
                let sample = rng.pick(&samples);
                Rule::try_from(rng.mutate_text(sample, WORDS))
                    .inspect_err(|mistake| assert!(mistake.len() < 4000, "{} bytes", mistake.len()))
            });
            let (Ok(narrow), Ok(wide)) = (narrow, wide) else { return false };
            assert_eq!(Rule::try_from(String::from(narrow.clone())).as_ref(), Ok(&narrow));
            assert!(narrow.is_within(std::slice::from_ref(&narrow)), "{narrow}");
            if narrow.is_within(std::slice::from_ref(&wide)) {
                assert!(
                    destinations.iter().all(|to| wide.matches(to) || !narrow.matches(to)),
                    "{narrow} {wide}"
                );
            }
            true
        });
    }
}
