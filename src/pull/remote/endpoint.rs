//! One server that speaks the distribution specification, a registry or its mirror, and the way to log in to it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Error, Result, bail, ensure};
use ureq::http::{Method, StatusCode, Uri};

use super::challenge::Challenge;
use super::http::{Client, Request, Response};
use super::retry::{Failure, Kind, Patience};
use super::url;
use crate::pull::Fetch;
use crate::pull::credentials::{self, Credential, Secret};
use crate::pull::reference::{DOCKER_HUB, registry_name};
use crate::request::Persona;
use crate::sys::lock;

const DOCKER_HUB_SERVER: &str = "registry-1.docker.io";
const MAX_TOKEN_ANSWER: u64 = 1 << 20;

pub struct Endpoint<'a> {
    fetch: &'a Fetch<'a>,
    client: Client,
    /// As references and credential files name it.
    pub name: String,
    is_plain: AtomicBool,
    /// Empty for a login.
    repository: String,
    credential: OnceLock<Option<Credential>>,
    authorization: Mutex<Option<String>>,
}

impl<'a> Endpoint<'a> {
    /// Without `given`, credentials are looked up by the server's name when it asks for them.
    pub fn new(fetch: &'a Fetch, name: &str, repository: &str, given: Option<Credential>) -> Endpoint<'a> {
        let is_insecure = |entry: &String| registry_name(entry).is_ok_and(|entry| entry == name);
        Endpoint {
            fetch,
            client: Client::default(),
            name: name.to_owned(),
            is_plain: (fetch.request.no_https || fetch.settings.registry.insecure.iter().any(is_insecure)).into(),
            repository: repository.to_owned(),
            credential: given.map_or_else(OnceLock::new, |given| Some(given).into()),
            authorization: Mutex::default(),
        }
    }

    /// From `[SCHEME://]HOST[/PREFIX]`. The user's flags and variables are for the registry, and never for a mirror.
    pub fn mirror(fetch: &'a Fetch, address: &str, repository: &str) -> Result<Endpoint<'a>> {
        let name = registry_name(address).context("a mirror in the configuration is wrong")?;
        let (scheme, rest) = address.split_once("://").unzip();
        let prefix = rest.unwrap_or(address).split_once('/').map_or("", |(_, path)| path.trim_matches('/'));
        let prefix =
            prefix.strip_prefix("v2").filter(|rest| rest.is_empty() || rest.starts_with('/')).unwrap_or(prefix);
        let mirror = Endpoint::new(fetch, &name, format!("{prefix}/{repository}").trim_start_matches('/'), None);
        scheme.inspect(|&scheme| mirror.is_plain.store(scheme == "http", Ordering::Relaxed));
        Ok(mirror)
    }

    /// A request for something of the repository's, such as `manifests/latest`.
    pub fn request(&self, path: &str, patience: Patience) -> Result<Request> {
        let server = if self.name == DOCKER_HUB { DOCKER_HUB_SERVER } else { &self.name };
        let scheme = if self.is_plain.load(Ordering::Relaxed) { "http" } else { "https" };
        let path = if self.repository.is_empty() { String::new() } else { format!("{}/{path}", self.repository) };
        Ok(Request::get(url::parse(&format!("{scheme}://{server}/v2/{path}"))?, patience))
    }

    /// Logs in if the server asks, or asks again because a token has expired.
    pub fn send(&self, mut request: Request) -> Result<Response> {
        request.authorization = lock(&self.authorization).clone();
        let response = match self.client.send(&request) {
            // Apptainer does this, and workflow engines' examples rely on it.
            Err(error)
                if Failure::kind_of(&error) == Some(Kind::NotTls)
                    && url::is_loopback(&request.url)
                    && Persona::current() == Persona::Singularity =>
            {
                self.is_plain.store(true, Ordering::Relaxed);
                request.url = url::parse(&request.url.to_string().replacen("https", "http", 1))?;
                self.client.send(&request)?
            }
            response => response?,
        };
        // A host that we were redirected to has no say in where credentials go.
        if response.status() != StatusCode::UNAUTHORIZED || !url::is_same_origin(&response.url, &request.url) {
            return Ok(response);
        }
        request.authorization = match Challenge::choose(response.headers("www-authenticate")) {
            Some(Challenge::Bearer { realm, service }) => {
                Some(self.token(&url::join(&request.url, &realm)?, service.as_deref(), request.patience)?)
            }
            Some(Challenge::Basic) => self.credential()?.and_then(Credential::basic_header),
            None => None,
        };
        if request.authorization.is_none() {
            return Ok(response);
        }
        lock(&self.authorization).clone_from(&request.authorization);
        self.client.send(&request)
    }

    pub fn fetch(&self, request: Request) -> Result<Response> {
        let response = self.send(request)?;
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(response)) }
    }

    fn credential(&self) -> Result<Option<&Credential>> {
        if self.credential.get().is_none() {
            let _ = self.credential.set(credentials::stored(&self.name, self.fetch.request)?);
        }
        Ok(self.credential.get().and_then(Option::as_ref))
    }

    /// Returns the value of an `Authorization` header.
    fn token(&self, realm: &Uri, service: Option<&str>, patience: Patience) -> Result<String> {
        let credential = self.credential()?;
        ensure!(
            credential.is_none() || !url::is_plain(realm) || self.is_plain.load(Ordering::Relaxed),
            "{} asks for credentials to be sent to {}, which is not encrypted",
            self.name,
            url::shown(realm)
        );
        let scope = format!("repository:{}:pull", self.repository);
        let mut fields = Vec::from_iter(service.map(|service| ("service", service)));
        fields.extend((!self.repository.is_empty()).then_some(("scope", scope.as_str())));
        let request = if let Some(Credential { secret: Secret::IdentityToken(token), .. }) = credential {
            fields.extend([("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "gpurun")]);
            Request { method: Method::POST, form: Some(url::form(&fields)), ..Request::get(realm.clone(), patience) }
        } else {
            let joint = if realm.query().is_some() { '&' } else { '?' };
            let url = url::parse(&format!("{realm}{joint}{}", url::form(&fields)))?;
            Request { authorization: credential.and_then(Credential::basic_header), ..Request::get(url, patience) }
        };
        let response = self.client.send(&request)?;
        if !response.status().is_success() {
            return Err(self.refusal(response));
        }
        // The parser's own error could quote the token.
        let answer: serde_json::Value =
            serde_json::from_slice(&response.into_bytes(MAX_TOKEN_ANSWER)?).unwrap_or_default();
        match ["token", "access_token"].iter().find_map(|name| answer[name].as_str().filter(|token| !token.is_empty()))
        {
            Some(token) => Ok(format!("Bearer {token}")),
            None => bail!("the token service at {} gives no token", url::shown(realm)),
        }
    }

    fn refusal(&self, response: Response) -> Error {
        let (name, status) = (&self.name, response.status().as_u16());
        let login = format!("`gpurun registry login docker://{name}`");
        let explanation = response.into_explanation();
        let hint = match (status, self.credential.get().and_then(Option::as_ref)) {
            (401 | 403, Some(used)) if self.repository.is_empty() => {
                format!("check the credentials from {}", used.origin)
            }
            (401 | 403, Some(used)) => format!("check the image's name, and the credentials from {}", used.origin),
            (401 | 403, None) => format!("check the image's name; a private image needs {login}"),
            (404, _) => "check the image's name and tag".into(),
            (407, _) => "put your name and password in the proxy's variable: http://NAME:PASSWORD@HOST:PORT".into(),
            _ => return explanation.into(),
        };
        explanation.hint(hint).into()
    }
}
