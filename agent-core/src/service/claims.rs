//! Decides whether a run or a restore may start, from the user's other threads that are at work. It reads the
//! stored records, so the answer holds for every replica.

use berth_proto::{error_with_hint, v1::Reason};
use serde_json::json;

use super::{Core, Record, ServiceError, ServiceResult, limits::over_limit, locks::NamedLock};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Claim {
    /// The thread wants to run, which it may if the user has fewer than this many runs.
    Run(usize),
    /// The thread wants its sandbox to itself, with no other thread running in it.
    Sandbox,
}

impl Claim {
    /// The claim of a run that finishes work which was accepted earlier. No limit on runs refuses it.
    pub(super) const ACCEPTED_RUN: Self = Self::Run(usize::MAX);
}

impl Core {
    /// Grants a claim or refuses it. The user's other claims wait for the returned lock, so keep it until the
    /// record that shows this claim is stored.
    pub(super) async fn claim(&self, record: &Record, claim: Claim) -> ServiceResult<NamedLock> {
        let guard = self.lock_named(&json!(["claims", record.tenant, record.user]).to_string()).await?;
        let others = self.table.others_at_work(record).await?;
        let mut sharing = others.iter().filter(|(key, _)| Some(key) == record.sandbox_key.as_ref());
        let busy = |message| Err(ServiceError::new(Reason::ThreadBusy, message));
        match claim {
            Claim::Sandbox if sharing.next().is_some() => {
                busy("another thread is at work in this sandbox; wait for it, or cancel it")
            }
            Claim::Run(_) if sharing.any(|(_, restores)| *restores) => {
                busy("another thread is rewinding this sandbox; try again in a moment")
            }
            Claim::Run(most) if others.len() >= most => Err(too_many_runs(format!(
                "the user has {most} runs already; wait for one, or have the operator raise `runs_per_user` in [serve]"
            ))),
            Claim::Run(_) if claim != Claim::ACCEPTED_RUN => {
                // Users of one tenant do not wait for each other here, so runs that begin at once can pass it.
                let most = self.limits.runs_per_tenant;
                if self.table.other_runs_of_tenant(record).await? >= most {
                    let problem = format!("the tenant has {most} runs already");
                    return Err(too_many_runs(over_limit(&problem, "wait for one", "runs_per_tenant")));
                }
                Ok(guard)
            }
            _ => Ok(guard),
        }
    }
}

fn too_many_runs(message: String) -> ServiceError {
    ServiceError(error_with_hint(Reason::QuotaExceeded, message, Some(std::time::Duration::from_secs(1))))
}
