//! The list of hosts that a sandbox is narrowed to, within those that its template allows.
//!
//! The key's own token can narrow the tenant's list further, but can never escape it. It cannot widen the
//! list, and the list survives both the sandbox's destruction and the loss of the database.

use berth_proto::v1::Reason;

use super::driver::Driver;
use crate::domain::{CallError, Details, Rule};

/// How many lists the store keeps for one tenant's keys that have no sandbox.
const MOST_KEPT: i64 = 1_000_000;

/// Replaces the sandbox's list with `rules`, if the caller may. `None` stands for the template's list.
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
    details.allow = rules;
    details.narrowed_by_key = !may_widen;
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
        let store = &self.sandboxes.store;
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

    /// Sets the list of a fork. It may reach only the hosts that both its original and its own key's last
    /// sandbox could.
    pub(super) async fn narrow_fork(
        &self,
        details: &mut Details,
        original: Option<Vec<Rule>>,
    ) -> Result<(), CallError> {
        details.allow = match (original, self.sandboxes.store.narrowing(&self.owner).await?) {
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
