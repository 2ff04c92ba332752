//! A Rust function as a tool.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    Context, Invocation, Tool, ToolCall, ToolError, ToolSpec,
    run::{Output, text_output},
};

type Body = dyn Fn(&ToolCall, Context) -> Result<BoxFuture<'static, Output>, ToolError> + Send + Sync;

/// A tool made by [`tool`].
#[derive(Clone)]
#[must_use]
pub struct FunctionTool {
    spec: ToolSpec,
    body: Arc<Body>,
    repeatable: bool,
    alone: bool,
}

/// Makes a tool of an async function. Its schema is derived from `A`, with `A`'s doc comments.
/// The model gets a string as it is, and any other result as JSON.
pub fn tool<A, R, F>(
    name: impl Into<String>,
    description: impl Into<String>,
    function: impl Fn(A, Context) -> F + Send + Sync + 'static,
) -> FunctionTool
where
    A: DeserializeOwned + JsonSchema,
    R: Serialize,
    F: Future<Output = Result<R, ToolError>> + Send + 'static,
{
    let body = move |call: &ToolCall, context| {
        let work = function(call.parse()?, context);
        let shown = async move {
            match serde_json::to_value(work.await?) {
                Ok(Value::String(words)) => text_output(words),
                Ok(Value::Null) => text_output("Done"),
                Ok(value) => text_output(value.to_string()),
                Err(error) => Err(ToolError::new(format!(
                    "the tool ran, but its result cannot be written as JSON: {error}"
                ))),
            }
        };
        Ok(Box::pin(shown) as BoxFuture<_>)
    };
    FunctionTool {
        spec: ToolSpec::new(name, description, schema_of::<A>()),
        body: Arc::new(body),
        repeatable: false,
        alone: false,
    }
}

impl FunctionTool {
    /// Marks it as [safe to repeat](Tool::is_repeatable).
    pub fn repeatable(mut self) -> Self {
        self.repeatable = true;
        self
    }

    /// Makes its calls [run alone](Tool::runs_alone).
    pub fn alone(mut self) -> Self {
        self.alone = true;
        self
    }

    /// Text for the system prompt, which is there only while the tool is on offer.
    pub fn instructions(mut self, text: impl Into<String>) -> Self {
        self.spec.instructions = Some(text.into());
        self
    }
}

#[async_trait]
impl Tool for FunctionTool {
    fn spec(&self) -> ToolSpec {
        self.spec.clone()
    }

    fn runs_alone(&self) -> bool {
        self.alone
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        self.repeatable
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        let work = (self.body)(&invocation.call, context.clone())?;
        work.await
    }
}

/// With no references, titles or formats of numbers, which cost tokens and which some servers refuse.
pub(crate) fn schema_of<T: JsonSchema>() -> Value {
    let trim = RecursiveTransform(|schema: &mut Schema| {
        schema.remove("title");
        let is_text = |kind: &Value| {
            kind == "string" || kind.as_array().is_some_and(|kinds| kinds.contains(&"string".into()))
        };
        if !schema.get("type").is_some_and(is_text) {
            schema.remove("format");
        }
    });
    let settings = SchemaSettings::draft2020_12().with_transform(trim).with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = Value::from(settings.into_generator().into_root_schema_for::<T>());
    if schema["type"] == "object" && schema["properties"].is_null() {
        schema["properties"] = json!({});
    }
    schema
}
