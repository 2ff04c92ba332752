//! The hosts that a sandbox is narrowed to. What its tenant has set, the key's own token can narrow
//! further, but never shed: not by widening, by destroying the sandbox or by outliving the database.

use berth_proto::v1::Reason;

use super::driver::Driver;
use crate::domain::{CallError, Details, Rule};

/// Of one tenant's keys that have no sandbox.
const MOST_KEPT: i64 = 1_000_000;

/// `rules` replace the list. `None` stands for the template's.
pub(super) fn apply(
    details: &mut Details,
    rules: Option<Vec<Rule>>,
    may_widen: bool,
    template: &[Rule],
) -> Result<(), CallError> {
    if let Some(wider) = rules.iter().flatten().find(|rule| !rule.is_within(template)) {
        let message = format!(
            "the template does not allow {wider}; `berth templates` shows what it does, and the operator can add more"
        );
        return Err(CallError::new(Reason::InvalidArgument, message));
    }
    let is_narrower =
        |old: &Vec<Rule>| rules.as_deref().unwrap_or(template).iter().all(|rule| rule.is_within(old));
    if !may_widen && !details.allow.as_ref().is_none_or(is_narrower) {
        return Err(CallError::new(
            Reason::Forbidden,
            "this token may only narrow the list further; use a tenant's token",
        ));
    }
    details.granted = details.granted_hosts().filter(|_| !may_widen).cloned();
    (details.allow, details.narrowed_by_key) = (rules, !may_widen);
    details.made_by_key &= !may_widen;
    Ok(())
}

impl Driver {
    /// Sets the list of a new sandbox, starting from what the tenant gave the key's last one.
    pub(super) async fn narrow_new(
        &self,
        details: &mut Details,
        asked: Option<Vec<Rule>>,
        may_widen: bool,
        template: &[Rule],
    ) -> Result<(), CallError> {
        let store = &self.shared.store;
        details.allow = store.narrowing(&self.owner).await?;
        if asked.is_none() {
            return Ok(());
        }
        if may_widen
            && details.allow.is_none()
            && store.count_narrowings(&self.owner.tenant).await? >= MOST_KEPT
        {
            let message = format!(
                "the tenant has {MOST_KEPT} narrowed keys with no sandbox, which is the most; erase some with `berth user erase`, or use a template with fewer hosts"
            );
            return Err(CallError::new(Reason::QuotaExceeded, message));
        }
        apply(details, asked, may_widen, template)
    }

    /// Likewise for a fork, which may reach no more than its original, nor than its own key's last sandbox.
    pub(super) async fn narrow_fork(
        &self,
        details: &mut Details,
        original: Option<Vec<Rule>>,
    ) -> Result<(), CallError> {
        details.allow = match (original, self.shared.store.narrowing(&self.owner).await?) {
            (Some(original), Some(kept)) => {
                let of_original = original.iter().filter(|rule| rule.is_within(&kept));
                let of_kept =
                    kept.iter().filter(|rule| rule.is_within(&original) && !original.contains(rule));
                Some(of_original.chain(of_kept).cloned().collect())
            }
            (original, kept) => original.or(kept),
        };
        Ok(())
    }
}
