//! Ending a run with a value that fits a schema.

use std::sync::Arc;

use async_trait::async_trait;
use jsonschema::Validator;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Context, Error, ErrorKind, Invocation, Message, Middleware, ModelInfo, ModelRequest, NextModel, Reply,
    Result, Slot, State, Tool, ToolCall, ToolError, ToolSpec,
    model::can_enforce,
    run::{NAME_BYTES, Output, check_name, is_name_character, text_output},
    state::Structured,
    text::first_chars,
    tools::schema_of,
};

const ATTEMPTS: u32 = 4;
const SHOWN_FAULTS: usize = 10;

/// The shape of a run's final answer. An answer that does not fit goes back to the model, three times at most.
#[derive(Clone)]
#[must_use]
pub struct ResponseFormat {
    pub(crate) name: String,
    schema: Value,
    parse: fn(&Value) -> serde_json::Result<()>,
    native: Option<bool>,
}

impl ResponseFormat {
    /// The shape of `T`. Read the answer with [`State::response`].
    pub fn of<T: JsonSchema + DeserializeOwned>() -> Self {
        let name =
            T::schema_name().chars().filter(|c| is_name_character(*c)).take(NAME_BYTES).collect::<String>();
        Self { parse: |value| T::deserialize(value).map(drop), ..Self::schema(name, schema_of::<T>()) }
    }

    /// A JSON Schema of type `object`.
    pub fn schema(name: impl Into<String>, schema: Value) -> Self {
        Self { name: name.into(), schema, parse: |_| Ok(()), native: None }
    }

    /// Whether to use the provider's own mode, or else a tool named after the schema. By default
    /// the [model says](ModelInfo::native_response_format).
    pub fn native(mut self, native: bool) -> Self {
        self.native = Some(native);
        self
    }

    pub(crate) fn middleware(&self, model: &ModelInfo) -> Result<Arc<dyn Middleware>> {
        check_name(&self.name, "a response format")?;
        let wrong = |why: &dyn std::fmt::Display| {
            Error::config(format!("the response format's schema is wrong: {why}"))
        };
        let validator = jsonschema::validator_for(&self.schema).map_err(|error| wrong(&error))?;
        if self.schema["type"] != "object" {
            return Err(wrong(&"its type must be \"object\"; wrap other values in one"));
        }
        let is_possible = model.provider != "anthropic" || can_enforce(&self.schema);
        let native = self.native.unwrap_or(model.native_response_format && is_possible);
        Ok(Arc::new(Respond(Arc::new(Checker { format: self.clone(), validator, native }))))
    }
}

/// How many answers of this run did not fit, and the fault of the last.
#[derive(Default, Serialize, Deserialize)]
struct Misses(u32, String);

impl Slot for Misses {
    const KEY: &'static str = "berth.response.misses";
}

struct Checker {
    format: ResponseFormat,
    validator: Validator,
    native: bool,
}

impl Checker {
    /// Keeps a response that fits, and otherwise returns what is wrong.
    fn accept(&self, json: &str, context: &Context) -> Result<Option<String>> {
        let value = serde_json::from_str(json).map_err(|error| format!("it is not JSON ({error})"));
        match value.and_then(|value| self.check(value)) {
            Ok(value) => context.set_slot(&Structured(Some(value))).map(|()| None),
            Err(fault) => miss(fault, context).map(Some),
        }
    }

    fn check(&self, value: Value) -> Result<Value, String> {
        let faults = self.validator.iter_errors(&value).take(SHOWN_FAULTS);
        let faults: Vec<_> = faults
            .map(|fault| format!("at `{}`: {}", fault.instance_path(), first_chars(&fault.to_string(), 300)))
            .collect();
        if !faults.is_empty() {
            return Err(faults.join("; "));
        }
        (self.format.parse)(&value).map(|()| value).map_err(|error| error.to_string())
    }
}

fn miss(fault: String, context: &Context) -> Result<String> {
    context.update_slot(|misses: &mut Misses| *misses = Misses(misses.0 + 1, fault.clone()))?;
    Ok(fault)
}

#[derive(Clone)]
struct Respond(Arc<Checker>);

#[async_trait]
impl Middleware for Respond {
    fn tools(&self) -> Vec<Arc<dyn Tool>> {
        Vec::from_iter((!self.0.native).then(|| Arc::new(self.clone()) as _))
    }

    async fn before_agent(&self, state: &mut State, _: &Context) -> Result<()> {
        state.slots.lock().remove::<Misses>();
        Ok(())
    }

    async fn before_model(&self, state: &mut State, _: &Context) -> Result<()> {
        let Misses(count, fault) = state.slot()?;
        if state.slot::<Structured>()?.0.is_some() {
            state.finish();
        } else if count >= ATTEMPTS {
            state.slots.lock().remove::<Misses>();
            let message =
                format!("the model's answer did not fit the response format in {ATTEMPTS} attempts: {fault}");
            return Err(Error::new(ErrorKind::InvalidResponse, message));
        }
        Ok(())
    }

    async fn wrap_model_call(
        &self,
        mut request: ModelRequest,
        context: &Context,
        next: NextModel<'_>,
    ) -> Result<Reply> {
        let ResponseFormat { name, schema, .. } = &self.0.format;
        request.response_schema = self.0.native.then(|| Arc::new((name.clone(), schema.clone())));
        next.run(request, context).await
    }

    /// The tool is not forced on the model, since several providers refuse that while it thinks.
    async fn after_model(&self, state: &mut State, context: &Context) -> Result<()> {
        let last = state.messages().last().filter(|last| last.is_answer());
        let Some(answer) = last.map(Message::text) else { return Ok(()) };
        let fault = if self.0.native {
            self.0.accept(&answer, context)?
        } else {
            let fault = format!("it must be given by calling the tool {}", self.0.format.name);
            Some(miss(fault, context)?)
        };
        if let Some(fault) = fault {
            state.push(Message::user(format!(
                "Your answer is not in the required format: {fault}. Give it again."
            )));
        }
        Ok(())
    }
}

#[async_trait]
impl Tool for Respond {
    fn spec(&self) -> ToolSpec {
        let ResponseFormat { name, schema, .. } = &self.0.format;
        ToolSpec::new(name, "Give your final answer. This ends your work.", schema.clone())
            .with_instructions(format!("When your work is done, answer by calling {name}, and not in text."))
    }

    fn is_repeatable(&self, _: &ToolCall) -> bool {
        true
    }

    async fn call(&self, invocation: &Invocation, context: &Context) -> Output {
        match self.0.accept(&invocation.call.arguments, context)? {
            None => text_output("Accepted."),
            Some(fault) => {
                Err(ToolError::new(format!("the answer does not fit the schema: {fault}. Call again")))
            }
        }
    }
}
