//! Calls on the contexts of a sandbox's interpreter. Its cells are commands, and so are not here.

use berth_proto::{sandbox::capability, v1::*};

use super::{CallResult, call::Call};
use crate::{
    domain::validate,
    lifecycle::Purpose,
    link::{Bounds, GUEST_TIMEOUT, Method},
};

macro_rules! method {
    ($name:literal) => {
        Method {
            path: concat!("/berth.v1.ProcessService/", $name),
            capability: capability::CELLS,
            bounds: Bounds::FILES,
        }
    };
}

impl Call {
    pub(crate) async fn create_context(
        self,
        mut request: CreateContextRequest,
    ) -> CallResult<CreateContextResponse> {
        let context = request.context.get_or_insert_default();
        validate::context(&context.name)?;
        validate::folder(&context.working_dir)?;
        validate::user(&context.user)?;
        let target = self.target(request.sandbox.take())?;
        self.call_guest(&target, Purpose::Work, method!("CreateContext"), GUEST_TIMEOUT, request).await
    }

    pub(crate) async fn list_contexts(
        self,
        mut request: ListContextsRequest,
    ) -> CallResult<ListContextsResponse> {
        let target = self.target(request.sandbox.take())?;
        self.call_guest(&target, Purpose::Watch, method!("ListContexts"), GUEST_TIMEOUT, request).await
    }

    pub(crate) async fn restart_context(
        self,
        mut request: RestartContextRequest,
    ) -> CallResult<RestartContextResponse> {
        validate::context(&request.name)?;
        let target = self.target(request.sandbox.take())?;
        let audit = self.begin_audit("context.restart", &target.owner.key, "", &request.name)?;
        audit.end_with(
            self.call_guest(&target, Purpose::Work, method!("RestartContext"), GUEST_TIMEOUT, request).await,
        )
    }

    pub(crate) async fn delete_context(
        self,
        mut request: DeleteContextRequest,
    ) -> CallResult<DeleteContextResponse> {
        validate::context(&request.name)?;
        let target = self.target(request.sandbox.take())?;
        let audit = self.begin_audit("context.delete", &target.owner.key, "", &request.name)?;
        audit.end_with(
            self.call_guest(&target, Purpose::Work, method!("DeleteContext"), GUEST_TIMEOUT, request).await,
        )
    }
}
