//! The Python interpreter: what its cells give, and its contexts.

use berth_proto::v1;
use bytes::Bytes;

use crate::{Command, Error, Result, RunResult, Sandbox, connection::call, wire::unless_empty};

/// One value that a cell has shown, in each format that it has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CellResult {
    /// Whether it is the value of the cell's last expression.
    pub is_main: bool,
    /// What `repr` gives.
    pub text: Option<String>,
    /// HTML, which is as untrusted as the code that made it.
    pub html: Option<String>,
    /// Markdown.
    pub markdown: Option<String>,
    /// An SVG image, which is untrusted too.
    pub svg: Option<String>,
    /// LaTeX.
    pub latex: Option<String>,
    /// JavaScript.
    pub javascript: Option<String>,
    /// JSON, as of a dict or a list.
    pub json: Option<String>,
    /// A PNG image, as of a plot.
    pub png: Option<Bytes>,
    /// A JPEG image.
    pub jpeg: Option<Bytes>,
    /// A PDF.
    pub pdf: Option<Bytes>,
    /// A pandas DataFrame, as a JSON object with a list for each column.
    pub data: Option<String>,
    /// Any other formats, as a JSON object by media type.
    pub extra: Option<String>,
}

impl CellResult {
    pub(crate) fn from_wire(result: v1::CellResult) -> Self {
        let bytes = |data: Bytes| Some(data).filter(|data| !data.is_empty());
        Self {
            is_main: result.is_main,
            text: unless_empty(result.text),
            html: unless_empty(result.html),
            markdown: unless_empty(result.markdown),
            svg: unless_empty(result.svg),
            latex: unless_empty(result.latex),
            javascript: unless_empty(result.javascript),
            json: unless_empty(result.json),
            png: bytes(result.png),
            jpeg: bytes(result.jpeg),
            pdf: bytes(result.pdf),
            data: unless_empty(result.data),
            extra: unless_empty(result.extra),
        }
    }
}

/// An exception that a cell raised, or what else ended it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CellError {
    /// The name of the exception's class.
    pub name: String,
    /// Its message.
    pub value: String,
    /// Its traceback, as plain text.
    pub traceback: String,
}

impl CellError {
    pub(crate) fn from_wire(v1::CellError { name, value, traceback }: v1::CellError) -> Self {
        Self { name, value, traceback }
    }
}

/// A set of variables in the interpreter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Context {
    /// What [`Command::python_in`] takes.
    pub name: String,
    /// The folder in which it starts.
    pub working_dir: String,
    /// The user that it runs as.
    pub user: String,
    /// Whether its Python process is running. That starts with its first cell.
    pub running: bool,
}

impl Context {
    fn from_wire(v1::Context { name, working_dir, user, running }: v1::Context) -> Self {
        Self { name, working_dir, user, running }
    }
}

impl Sandbox {
    /// Runs Python with the variables of earlier cells. It is short for running [`Command::python`].
    pub async fn run_code(&self, code: impl Into<String>) -> Result<RunResult> {
        self.run(Command::python(code)).await
    }

    /// Makes a context that starts in `working_dir`, or in the sandbox's working folder, unless it exists.
    pub async fn create_context(&self, name: &str, working_dir: Option<&str>) -> Result<Context> {
        let context = v1::Context {
            name: name.into(),
            working_dir: working_dir.unwrap_or_default().into(),
            user: self.user.clone(),
            running: false,
        };
        let request = v1::CreateContextRequest { sandbox: self.reference(), context: Some(context) };
        let reply = call!(self.connection, processes.create_context(request))?;
        reply.context.map(Context::from_wire).ok_or_else(|| Error::malformed("context"))
    }

    /// Returns the interpreter's contexts, oldest first.
    pub async fn contexts(&self) -> Result<Vec<Context>> {
        let request = v1::ListContextsRequest { sandbox: self.reference() };
        let reply = call!(self.connection, processes.list_contexts(request))?;
        Ok(reply.contexts.into_iter().map(Context::from_wire).collect())
    }

    /// Ends a context's running cell and its subprocesses, and drops its variables. It returns false if there is
    /// no such context. Cells that name none run in `"default"`.
    pub async fn restart_context(&self, name: &str) -> Result<bool> {
        let request = v1::RestartContextRequest { sandbox: self.reference(), name: name.into() };
        Ok(call!(self.connection, processes.restart_context(request))?.existed)
    }

    /// Works like [`Self::restart_context`], and also removes the context.
    pub async fn delete_context(&self, name: &str) -> Result<bool> {
        let request = v1::DeleteContextRequest { sandbox: self.reference(), name: name.into() };
        Ok(call!(self.connection, processes.delete_context(request))?.existed)
    }
}
