//! The greeting that opens a link, and the record of whose sandbox this is.

use std::{fs, io, io::Write, path::Path};

use berth_proto::{
    error,
    guest::{HelloRequest, HelloResponse, Owner, guest_service_server::GuestService},
    sandbox::{PRIVATE_FOLDER, capability},
    v1::Reason,
};
use prost::Message;
use tonic::{Request, Response};

use super::{Api, Reply};

#[tonic::async_trait]
impl GuestService for Api {
    async fn hello(&self, request: Request<HelloRequest>) -> Reply<HelloResponse> {
        let HelloRequest { owner, env } = request.into_inner();
        if let Some(owner) = owner {
            claim(&owner).map_err(|cause| {
                error(Reason::SandboxFailed, format!("cannot claim the sandbox: {cause}"))
            })?;
        }
        self.processes.set_sandbox_env(env);
        Ok(Response::new(HelloResponse {
            capabilities: vec![capability::PROCESSES.into(), capability::FILES.into()],
        }))
    }
}

fn claim(owner: &Owner) -> io::Result<()> {
    // The name carries the format's version.
    let path = Path::new(PRIVATE_FOLDER).join("owner.v1");
    match fs::read(&path) {
        // An empty file is what a power loss can leave of a claim; the store still knows the owner.
        Ok(stored) if !stored.is_empty() => {
            let stored = Owner::decode(stored.as_slice())?;
            let same = (&stored.tenant, &stored.key) == (&owner.tenant, &owner.key);
            if same { Ok(()) } else { Err(io::Error::other("its storage belongs to another key")) }
        }
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => {
            let draft = path.with_extension("new");
            fs::File::create(&draft)?.write_all(&owner.encode_to_vec())?;
            fs::rename(draft, path)
        }
    }
}
