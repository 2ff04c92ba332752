//! Turns E2B's network rules into a list of allowed hosts, which can only narrow the template's.

use berth_proto::v1::{AllowList, SetAllowRequest};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Result,
    exchange::{Exchange, Reply, no_content},
    routes::unsupported,
    settings::find,
};
use crate::{RequestBody, domain::Rule};

pub(super) const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    pub(super) allow_public_traffic: Option<bool>,
    /// Only an update has this field here.
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    rules: Option<std::collections::BTreeMap<String, IgnoredAny>>,
    egress_proxy: Option<IgnoredAny>,
    mask_request_host: Option<IgnoredAny>,
}

/// Returns the hosts for a sandbox of this template. `None` stands for all that the template allows.
pub(super) fn allow_list(
    exchange: &Exchange,
    template: &str,
    network: Network,
    has_internet: Option<bool>,
) -> Result<Option<AllowList>> {
    if network.rules.as_ref().is_some_and(|rules| !rules.is_empty()) {
        return Err(unsupported(
            "Berth has no `rules` that change requests; to add a credential, use `berth secret set`",
        ));
    }
    if network.egress_proxy.is_some() {
        return Err(unsupported(
            "a sandbox cannot choose an `egressProxy`; set `egress.proxy` in the service's config",
        ));
    }
    if network.mask_request_host.is_some() {
        return Err(unsupported(
            "Berth has no `maskRequestHost`; a server in a sandbox always sees `localhost:PORT`",
        ));
    }
    let mut denied = network.deny_out.unwrap_or_default();
    denied.extend((has_internet == Some(false)).then(|| EVERYTHING.into()));
    let hosts =
        narrow(&exchange.service.allowed_hosts(template)?, network.allow_out.unwrap_or_default(), &denied)?;
    Ok(hosts.map(|hosts| AllowList { hosts }))
}

fn narrow(template: &[Rule], allowed: Vec<String>, denied: &[String]) -> Result<Option<Vec<String>>> {
    let has_everything = |list: &[String]| list.iter().any(|entry| entry == EVERYTHING);
    // For E2B, whatever is allowed beats whatever is denied.
    if denied.is_empty() || has_everything(&allowed) {
        return Ok(None);
    }
    if !has_everything(denied) && !template.is_empty() {
        return Err(unsupported(format!(
            "Berth cannot deny single addresses; deny {EVERYTHING}, and list in `allowOut` what the sandbox may reach"
        )));
    }
    Ok(Some(allowed.into_iter().flat_map(|host| rules_for(template, host)).collect()))
}

/// Returns the rules that let a sandbox reach `host` on the ports that its template allows. If the template allows
/// none, this returns the host itself, which the service then refuses by name.
fn rules_for(template: &[Rule], host: String) -> Vec<String> {
    let bracketed = if host.matches(':').count() > 1 { format!("[{host}]") } else { host.clone() };
    let rule = |ports: &str| Rule::try_from(format!("{bracketed}{ports}")).ok();
    let Some(every_port) = rule(":1-65535") else { return vec![host] };
    let every_port = [every_port];
    let inside = template.iter().filter(|own| own.is_within(&every_port)).cloned();
    let on_their_ports =
        template.iter().filter_map(|own| rule(&own.ports_suffix())).filter(|rule| rule.is_within(template));
    let mut rules: Vec<String> = inside.chain(on_their_ports).map(|rule| rule.to_string()).collect();
    rules.sort();
    rules.dedup();
    if rules.is_empty() { vec![host] } else { rules }
}

pub(super) async fn update(exchange: Exchange, body: RequestBody) -> Result<Reply> {
    let network: Network = exchange.json(body).await?;
    let found = find(exchange.call(), &exchange.parameter).await?;
    let has_internet = network.allow_internet_access;
    let allow = allow_list(&exchange, &found.sandbox.template, network, has_internet)?;
    exchange.call().set_allow(SetAllowRequest { sandbox: found.reference(), allow }).await?;
    no_content()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_only_ever_narrow_the_template() {
        let texts = |list: &[&str]| Vec::from_iter(list.iter().map(ToString::to_string));
        let template =
            texts(&["*.a.test", "10.1.0.0/16:5432"]).into_iter().map(|text| Rule::try_from(text).unwrap());
        let template: Vec<Rule> = template.collect();
        let narrowed = |allowed: &[&str], denied: &[&str]| narrow(&template, texts(allowed), &texts(denied));

        assert_eq!(narrowed(&["b.test"], &[]).unwrap(), None);
        assert_eq!(narrowed(&[EVERYTHING], &[EVERYTHING]).unwrap(), None);
        assert_eq!(narrowed(&[], &[EVERYTHING]).unwrap(), Some(vec![]));
        let cases = [
            ("x.a.test", "x.a.test"),
            ("10.1.2.3", "10.1.2.3:5432"),
            ("10.0.0.0/8", "10.1.0.0/16:5432"),
            ("b.test", "b.test"),
        ];
        for (asked, rule) in cases {
            assert_eq!(narrowed(&[asked], &[EVERYTHING]).unwrap(), Some(texts(&[rule])));
        }
        assert!(narrowed(&[], &["10.1.2.3"]).is_err());
        assert_eq!(narrow(&[], vec![], &texts(&["10.1.2.3"])).unwrap(), Some(vec![]));
    }
}
