//! The one policy for a request that a server refuses: each remedy changes the request, the remedies combine, and a
//! thread remembers those that worked. Waiting is the endpoint's, and summarizing the summarization middleware's.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{failure::Failure, messages, provider::Dialect};
use crate::{Block, ErrorKind, Message, ModelRequest, Role, Slot, run::schema};

/// The answer does not depend on these fields much, so a request can do without one that its server refuses.
const OPTIONAL_FIELDS: [&str; 9] = [
    "include",
    "prompt_cache_key",
    "stream_options",
    "reasoning_effort",
    "reasoning",
    "temperature",
    "top_p",
    "top_k",
    "thinking",
];
const OUTPUT_LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];

static CANNOT_SEE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let pattern = r"multi-?modal|(not|no endpoints found that) support[a-z ]* (image|vision)|image_url.{0,20}(only supported|expected)";
    Regex::new(pattern).ok()
});

/// What a thread has learned of each model, by `provider:name`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Learned(pub(super) BTreeMap<String, Adaptations>);

impl Slot for Learned {
    const KEY: &'static str = "berth.adaptations";
}

/// The ways in which requests to one model differ from the usual.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Adaptations {
    pub(super) cannot_see: bool,
    /// The hashes of the images that are left out.
    images: BTreeSet<String>,
    /// Whether a reply may be marked as made without the reasoning before it.
    has_fresh_start: bool,
    /// Whether this request leaves out all earlier reasoning. Its reply is then marked.
    #[serde(skip)]
    pub(super) starts_fresh: bool,
    fields: BTreeSet<String>,
    most_output_tokens: Option<u64>,
    uses_max_completion_tokens: bool,
    uses_thinking_budget: bool,
    has_plain_schemas: bool,
    has_format_in_prompt: bool,
}

/// An image at its place in the conversation.
#[derive(Clone, Copy)]
struct Image<'a> {
    /// It is empty for an image in a prompt.
    call_id: &'a str,
    base64: &'a str,
}

impl Image<'_> {
    /// The call is part of the hash, so that an image which was left out can be read again.
    fn hash(self) -> String {
        let hash = Sha256::new().chain_update(self.call_id).chain_update(self.base64).finalize();
        format!("{:.16}", hex::encode(hash))
    }
}

fn images_in(messages: &[Message]) -> impl Iterator<Item = Image<'_>> {
    let places = messages.iter().flat_map(|message| {
        let results = message.tool_results().map(|result| (result.call_id.as_str(), &result.blocks));
        [("", &message.blocks)].into_iter().chain(results)
    });
    places.flat_map(|(call_id, blocks)| {
        blocks.iter().filter_map(move |block| match block {
            Block::Image { base64, .. } => Some(Image { call_id, base64 }),
            _ => None,
        })
    })
}

fn has_reasoning(messages: &[Message]) -> bool {
    let is_opaque = |block: &Block| match block {
        Block::Reasoning { native, .. } => native.is_some(),
        Block::ToolCall(call) => call.native.is_some(),
        _ => false,
    };
    messages.iter().any(|message| message.blocks.iter().any(is_opaque))
}

/// The ids and signatures of a reply's other parts refer to its reasoning, so they go with it.
fn remove_reasoning(message: &mut Message) {
    message.blocks.retain(|block| !matches!(block, Block::Reasoning { .. } | Block::Native(_)));
    for block in &mut message.blocks {
        if let Block::ToolCall(call) = block {
            call.native = None;
        }
    }
}

impl Adaptations {
    /// Returns the conversation and the tools as they are sent.
    pub(super) fn request(&self, original: &ModelRequest) -> ModelRequest {
        let mut request = original.clone();
        if (self.cannot_see || !self.images.is_empty()) && images_in(original.messages()).next().is_some() {
            request.messages_mut().iter_mut().for_each(|message| self.remove_images("", &mut message.blocks));
        }
        if self.has_fresh_start {
            let (all, marker) = (original.messages(), messages::fresh_start());
            let marked = all.iter().rposition(|message| message.blocks.first() == Some(&marker));
            let end = if self.starts_fresh { all.len() } else { marked.unwrap_or(0) };
            request.messages_mut()[..end].iter_mut().for_each(remove_reasoning);
        }
        for (index, tool) in original.tools().iter().enumerate() {
            match schema::portable(&tool.parameters) {
                portable if self.has_plain_schemas => {
                    request.tools_mut()[index].parameters = schema::plain(&portable)
                }
                std::borrow::Cow::Owned(portable) => request.tools_mut()[index].parameters = portable,
                std::borrow::Cow::Borrowed(_) => {}
            }
        }
        if let Some(format) = request.response_schema.take_if(|_| self.has_format_in_prompt) {
            request.system_mut().push(format!(
                "Give your final answer as JSON alone, with no code fence, in this JSON Schema: {}",
                format.1
            ));
        }
        request
    }

    fn remove_images(&self, call_id: &str, blocks: &mut [Block]) {
        for block in blocks {
            match block {
                Block::ToolResult(result) => self.remove_images(&result.call_id, &mut result.blocks),
                Block::Image { .. } if self.cannot_see => {
                    *block = Block::text("[The image is left out: this model cannot take it.]")
                }
                Block::Image { base64, .. } if self.images.contains(&Image { call_id, base64 }.hash()) => {
                    *block = Block::text(
                        "[The image is left out: the model's server refused the request with it.]",
                    );
                }
                _ => {}
            }
        }
    }

    /// Changes the fields of an encoded request.
    pub(super) fn change_fields(&self, body: &mut Value) {
        let Some(fields) = body.as_object_mut() else { return };
        if self.uses_max_completion_tokens
            && let Some(limit) = fields.shift_remove("max_tokens")
        {
            fields.insert("max_completion_tokens".into(), limit);
        }
        for name in OUTPUT_LIMITS {
            if let (Some(most), Some(limit)) = (self.most_output_tokens, fields.get_mut(name)) {
                *limit = limit.as_u64().map_or(most, |limit| limit.min(most)).into();
            }
        }
        if self.uses_thinking_budget {
            messages::use_thinking_budget(fields);
        }
        fields.retain(|name, _| !self.fields.contains(name));
    }

    /// Applies the first remedy that fits the refusal of `request`, which was sent with the fields in `body`.
    /// It returns what the remedy does, or `None` if there is none.
    pub(super) fn remedy(
        &mut self,
        failure: &Failure,
        request: &ModelRequest,
        body: &Value,
        dialect: Dialect,
    ) -> Option<String> {
        if failure.status == 413 {
            return self.shed_images(request);
        }
        // A local server answers some requests that it cannot take with a 500.
        if !failure.is_refusal() && failure.status != 500 && failure.status != 404
            || failure.kind == ErrorKind::ContextOverflow
        {
            return None;
        }
        let names_no_cause = failure.is_refusal() && !failure.is_about_policy();
        self.mend_images(failure, request)
            .or_else(|| self.mend_fields(failure, body, dialect).filter(|_| failure.status != 500))
            .or_else(|| self.mend_schemas(failure, request))
            .or_else(|| self.mend_reasoning(failure, request))
            .or_else(|| names_no_cause.then(|| self.leave_out_all(request)).flatten())
    }

    /// Leaves out the older half of the images' bytes.
    fn shed_images(&mut self, request: &ModelRequest) -> Option<String> {
        let total: usize = images_in(request.messages()).map(|image| image.base64.len()).sum();
        let mut shed = 0;
        for image in images_in(request.messages()) {
            if shed * 2 < total {
                self.images.insert(image.hash());
                shed += image.base64.len();
            }
        }
        (total > 0).then(|| "leaving older images out".into())
    }

    fn mend_images(&mut self, failure: &Failure, request: &ModelRequest) -> Option<String> {
        let all = request.messages();
        images_in(all).next().filter(|_| failure.says(&["image", "multimodal", "multi-modal", "vision"]))?;
        let is_of_one_image = failure.says(&["format", "media type", "media_type"]);
        if !is_of_one_image && CANNOT_SEE.as_ref().is_some_and(|words| words.is_match(&failure.body)) {
            self.cannot_see = true;
            return Some("leaving all images out".into());
        }
        // The server has taken the earlier images before.
        let new_from = all.iter().rposition(|message| message.role == Role::Assistant).unwrap_or(0);
        let newest = images_in(&all[new_from..])
            .last()
            .filter(|_| !failure.says(&["too many", "at most", "maximum number"]));
        match newest {
            Some(_) => {
                self.images.extend(images_in(&all[new_from..]).map(Image::hash));
                Some("leaving the newest images out".into())
            }
            None => self.shed_images(request),
        }
    }

    fn mend_fields(&mut self, failure: &Failure, body: &Value, dialect: Dialect) -> Option<String> {
        if dialect == Dialect::Chat
            && body.get("max_tokens").is_some()
            && failure.says(&["max_completion_tokens"])
            && !failure.says(&["too large"])
        {
            self.uses_max_completion_tokens = true;
            return Some("sending max_completion_tokens".into());
        }
        if let Some(asked) =
            OUTPUT_LIMITS.iter().find_map(|name| body[name].as_u64()).filter(|_| failure.says(&OUTPUT_LIMITS))
            && let Some(most) = failure.numbers().filter(|number| (1000..asked).contains(number)).max()
        {
            self.most_output_tokens = Some(most);
            return Some(format!("asking for at most {most} tokens"));
        }
        if body["thinking"]["type"] == "adaptive" && failure.says(&["adaptive", "effort"]) {
            self.uses_thinking_budget = true;
            return Some("giving its thinking a budget".into());
        }
        if failure.needs_responses_dialect()
            || failure.says(&["signature", "messages.", "input[", "different conversation"])
        {
            return None;
        }
        let is_named = |name: &&&str| match **name {
            "include" => failure.says(&[
                "'include'",
                "\"include\"",
                "encrypted content is not",
                "reasoning.encrypted_content",
            ]),
            "reasoning" => {
                failure.says(&["'reasoning", "\"reasoning\"", "reasoning.effort", "support reasoning"])
            }
            "reasoning_effort" => failure.says(&["reasoning_effort", "support thinking"]),
            name => failure.says(&[name]),
        };
        // A wrong value is the user's to correct, and the server's message lists the right ones.
        let is_wrong_value = failure.says(&["supported values", "must be one of", "invalid value"]);
        let name = OPTIONAL_FIELDS
            .iter()
            .filter(|name| body.get(name).is_some())
            .find(is_named)
            .filter(|_| !is_wrong_value)?;
        self.fields.insert((*name).into());
        Some(format!("leaving out the field {name}"))
    }

    fn mend_schemas(&mut self, failure: &Failure, request: &ModelRequest) -> Option<String> {
        let is_of_format = failure.says(&[
            "response_format",
            "output_config",
            "output_format",
            "text.format",
            "json_schema",
        ]);
        let is_of_tools =
            failure.says(&["schema", "function_declarations", "function.parameters", "].parameters"]);
        if request.response_schema().is_some() && (is_of_format || (is_of_tools && !failure.says(&["tools"])))
        {
            self.has_format_in_prompt = true;
            return Some("putting the response format in the prompt".into());
        }
        let would_change =
            request.tools().iter().any(|tool| schema::plain(&tool.parameters) != tool.parameters);
        (is_of_tools && would_change && !std::mem::replace(&mut self.has_plain_schemas, true))
            .then(|| "simplifying the tools' schemas".into())
    }

    fn mend_reasoning(&mut self, failure: &Failure, request: &ModelRequest) -> Option<String> {
        let words =
            ["bound to a different conversation", "signature", "thinking", "encrypted", "reasoning", "'rs_"];
        let fits = failure.says(&words) && !failure.needs_responses_dialect();
        (fits && self.start_fresh(request)).then(|| "leaving earlier reasoning out".into())
    }

    fn start_fresh(&mut self, request: &ModelRequest) -> bool {
        let changes_something = !self.starts_fresh && has_reasoning(request.messages());
        self.starts_fresh |= changes_something;
        self.has_fresh_start |= changes_something;
        changes_something
    }

    /// For a refusal that names no cause, this leaves out what only some servers take. It is remembered only if it works.
    fn leave_out_all(&mut self, request: &ModelRequest) -> Option<String> {
        if self.start_fresh(request) {
            return Some("trying without earlier reasoning".into());
        }
        let before = self.images.len();
        self.images.extend(images_in(request.messages()).map(Image::hash));
        (self.images.len() > before).then(|| "trying without the images".into())
    }
}
