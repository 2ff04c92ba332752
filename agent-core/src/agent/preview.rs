//! Seeing a request without sending it.

use async_trait::async_trait;

use crate::{
    Agent, Context, Error, ErrorKind, Model, ModelInfo, ModelRequest, NextModel, Reply, Result, State,
    shared::Handle,
};

impl Agent {
    /// The first request that the model would get for `prompt`, after all middleware. Skills and
    /// memory are loaded for it.
    pub async fn preview(&self, prompt: impl Into<String>, context: &Context) -> Result<ModelRequest> {
        let state = &mut State::new(prompt);
        let context = &self.step_context(state, context);
        self.start(state, context).await?;
        self.prepare(state, context).await?;
        let model = Recorder { info: self.0.model.info(), request: Handle::new(None) };
        let next = NextModel { middleware: &self.0.middleware, model: &model };
        next.run(self.request(state, context)?, context).await?;
        let request = model.request.lock().take();
        request.ok_or_else(|| Error::new(ErrorKind::Other, "middleware answered in the model's place"))
    }
}

struct Recorder {
    info: ModelInfo,
    request: Handle<Option<ModelRequest>>,
}

#[async_trait]
impl Model for Recorder {
    fn info(&self) -> ModelInfo {
        self.info.clone()
    }

    async fn reply(&self, request: &ModelRequest, _: &Context) -> Result<Reply> {
        *self.request.lock() = Some(request.clone());
        Ok(Reply::new(vec![crate::Block::text("This request was not sent.")]))
    }
}
