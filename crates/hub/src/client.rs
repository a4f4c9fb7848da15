//! Requests to the Hub, with the waits and second tries that it asks for.

use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use ureq::http::{Method, Request, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::redirects::{self, MAX_REDIRECTS};
use crate::{Error, OnDownload, Result, environment};

pub(crate) type Response = ureq::http::Response<Body>;

/// How often a request is tried again when nothing else can serve.
pub(crate) const RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// The Hub's rate limits are over five minutes. A longer wait is not sat out.
const LONGEST_WAIT: Duration = Duration::from_secs(330);
const BUFFER_BYTES: usize = 1 << 20;

pub(crate) struct Client {
    agent: Agent,
    pub endpoint: String,
    token: Option<String>,
    /// The repository's path on the Hub's site.
    page: String,
    on_download: Option<OnDownload>,
}

/// Why one try has failed.
enum Failure {
    Lasting(Error),
    Passing {
        cause: String,
        wait: Option<Duration>,
    },
    /// There is no network, or no server. That seldom mends within seconds.
    NoConnection(String),
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Timeout(_) => Self::passing("it has stopped answering"),
            ureq::Error::Io(error) if is_broken_off(&error) => Self::passing(error),
            ureq::Error::Protocol(error) => Self::passing(error),
            other => Self::NoConnection(other.to_string()),
        }
    }
}

impl Failure {
    fn passing(cause: impl ToString) -> Self {
        Self::Passing { cause: cause.to_string(), wait: None }
    }
}

fn is_broken_off(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof)
}

impl Client {
    pub fn new(page: String, on_download: Option<OnDownload>) -> Self {
        #[expect(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider takes minutes to build"
        )]
        let provider = rustls::crypto::ring::default_provider().into();
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("tokenmill/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // It would send the token on to another port of the same host.
            .max_redirects(0)
            .max_idle_connections_per_host(crate::download::CONNECTIONS)
            .input_buffer_size(BUFFER_BYTES);
        let endpoint = environment::endpoint();
        Self { agent: config.build().into(), endpoint, token: environment::token(), page, on_download }
    }

    pub fn report(&self, file: &str, done: u64, size: u64) {
        if let Some(report) = &self.on_download {
            report(file, done, size);
        }
    }

    pub fn is_on_hub(&self, url: &str) -> bool {
        redirects::is_on_server(url, &self.endpoint)
    }

    /// The headers of a reply, which may be a redirect.
    pub fn head(&self, url: &str, what: &str) -> Result<Response> {
        self.retrying(what, RETRIES, |_| self.send(Method::HEAD, url, None, what))
    }

    /// A reply of JSON, and the address of its next page.
    pub fn json<T: serde::de::DeserializeOwned>(
        &self,
        url: &str,
        what: &str,
        retries: u32,
    ) -> Result<(T, Option<String>)> {
        self.retrying(what, retries, |_| {
            let mut response = self.get(url, None, what)?;
            let next = header(&response, "link").and_then(next_page);
            let body = response.body_mut().with_config().limit(1 << 30).read_to_vec()?;
            // A proxy or a captive portal may answer in the Hub's place.
            let json =
                serde_json::from_slice(&body).map_err(|_| Failure::NoConnection("its reply is not JSON".into()))?;
            Ok((json, next))
        })
    }

    /// Gives `write` some bytes of a file of this `size`, in order. A transfer that breaks off carries on from there.
    pub fn transfer(
        &self,
        url: &str,
        size: Option<u64>,
        mut range: Range<u64>,
        what: &str,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES.min((range.end - range.start) as usize)];
        self.retrying(what, RETRIES, |has_progressed| {
            if range.is_empty() {
                return Ok(());
            }
            let response = self.get(url, Some(&range), what)?;
            if is_another_page(&response, size) {
                return Err(Failure::passing("its reply is not the file"));
            }
            let first = first_byte(&response, range.start).filter(|&first| first <= range.start);
            let first = first.ok_or_else(|| Failure::passing("it has sent other bytes than those asked for"))?;
            let mut body = response.into_body().into_reader();
            // A server may ignore the range, and send the whole file.
            io::copy(&mut (&mut body).take(range.start - first), &mut io::sink()).map_err(Failure::passing)?;
            while !range.is_empty() {
                let wanted = buffer.len().min((range.end - range.start) as usize);
                let count = body.read(&mut buffer[..wanted]).map_err(|error| match error.into() {
                    timeout @ ureq::Error::Timeout(_) => timeout.into(),
                    other => Failure::passing(other),
                })?;
                if count == 0 {
                    return Err(Failure::passing("the file has ended early"));
                }
                write(&buffer[..count]).map_err(Failure::Lasting)?;
                range.start += count as u64;
                *has_progressed = true;
            }
            // Only a connection whose end has been read is used again.
            _ = body.read(&mut [0]);
            Ok(())
        })
    }

    /// The same, into memory.
    pub fn bytes(&self, url: &str, size: Option<u64>, range: Range<u64>, what: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.transfer(url, size, range, what, |more| {
            bytes.extend_from_slice(more);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// A try that says that it has made progress earns all its retries anew.
    fn retrying<T>(
        &self,
        what: &str,
        retries: u32,
        mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let mut has_progressed = false;
            let (cause, asked_wait, allowed) = match attempt(&mut has_progressed) {
                Ok(value) => return Ok(value),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing { cause, wait }) => (cause, wait, retries),
                Err(Failure::NoConnection(cause)) => (cause, None, retries.min(2)),
            };
            if has_progressed {
                failures = 0;
            }
            let wait = asked_wait.unwrap_or(FIRST_WAIT * (1 << failures));
            if failures >= allowed || wait > LONGEST_WAIT {
                return Err(Error::Unreachable { what: what.into(), cause });
            }
            if asked_wait.is_some() {
                self.report(&format!("{what}, after the {} s that the Hub asks for", wait.as_secs()), 0, 0);
            }
            std::thread::sleep(wait);
            failures += 1;
        }
    }

    fn get(&self, url: &str, range: Option<&Range<u64>>, what: &str) -> Result<Response, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let mut response = self.send(Method::GET, &url, range, what)?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            url = redirects::target(&response, &url).map_err(|cause| Failure::NoConnection(cause.into()))?;
            // Only a connection whose end has been read is used again.
            _ = response.body_mut().read_to_vec();
        }
        Err(Failure::NoConnection(redirects::ENDLESS.into()))
    }

    fn send(&self, method: Method, url: &str, range: Option<&Range<u64>>, what: &str) -> Result<Response, Failure> {
        let lasting = |cause: String| Failure::Lasting(Error::Hub { what: what.into(), source: cause.into() });
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) = &self.token
            && self.is_on_hub(url)
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        let request =
            request.body(()).map_err(|error| lasting(format!("HF_TOKEN or HF_ENDPOINT is invalid: {error}")))?;
        let timeout =
            Some(if range.is_some() { environment::download_timeout() } else { environment::look_up_timeout() });
        let config = self.agent.configure_request(request).timeout_connect(timeout).timeout_per_read(timeout);
        let response = self.agent.run(config.build())?;

        match response.status() {
            status if status.is_success() || status.is_redirection() => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Failure::Lasting(Error::Denied(self.page.clone()))),
            StatusCode::NOT_FOUND => Err(Failure::Lasting(Error::NotFound(what.into()))),
            status if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                Err(Failure::Passing { cause: status.to_string(), wait: asked_wait(&response) })
            }
            status => Err(lasting(format!("the Hub has answered {status}"))),
        }
    }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// By `Retry-After`, or by the Hub's own `RateLimit: "api";r=0;t=55`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let until_reset = || {
        let mut fields = header(response, "ratelimit")?.split(';').map(str::trim);
        fields.clone().find(|&field| field == "r=0")?;
        fields.find_map(|field| field.strip_prefix("t="))
    };
    let text = until_reset().or_else(|| header(response, "retry-after"))?.trim();
    let until_date = || (chrono::DateTime::parse_from_rfc2822(text).ok()?.to_utc() - chrono::Utc::now()).to_std().ok();
    text.parse().map(Duration::from_secs).ok().or_else(until_date)
}

/// A proxy may answer with a page of its own, which would be taken for the file's first bytes.
fn is_another_page(response: &Response, size: Option<u64>) -> bool {
    if response.status() == StatusCode::PARTIAL_CONTENT {
        return false;
    }
    match response.body().content_length().zip(size) {
        Some((length, size)) => length != size,
        None => response.body().mime_type() == Some("text/html"),
    }
}

/// Where in the file the body starts. `None` if the reply's word on that cannot be read.
fn first_byte(response: &Response, asked: u64) -> Option<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0);
    }
    let Some(range) = header(response, "content-range") else { return Some(asked) };
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

fn next_page(links: &str) -> Option<String> {
    let link = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('>')?.0.into())
}
