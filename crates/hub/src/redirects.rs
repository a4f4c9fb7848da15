//! Where a redirect leads, and whether the user's token may follow it.

use url::Url;

use crate::client::{Response, header};

pub(crate) const MAX_REDIRECTS: usize = 10;
pub(crate) const ENDLESS: &str = "it is redirected without end";

/// The whole address to which a reply from `url` redirects.
pub(crate) fn target(response: &Response, url: &str) -> Result<String, &'static str> {
    let target = header(response, "location").and_then(|location| Url::parse(url).ok()?.join(location).ok());
    target.map(String::from).ok_or("a redirect leads nowhere")
}

/// As in `huggingface_hub`, another port is another server, except where HTTP's own gives way to that of HTTPS.
pub(crate) fn is_on_server(url: &str, endpoint: &str) -> bool {
    let (Ok(url), Ok(endpoint)) = (Url::parse(url), Url::parse(endpoint)) else { return false };
    let has_default_ports = url.port().is_none() && endpoint.port().is_none();
    let is_upgrade = url.scheme() == "https" && has_default_ports && url.host() == endpoint.host();
    url.origin() == endpoint.origin() || is_upgrade
}

#[cfg(test)]
mod tests {
    use super::is_on_server;

    #[test]
    fn a_server_is_its_scheme_host_and_port() {
        let same = ["http://hub.test/other", "http://HUB.test:80/hf/a", "https://hub.test/hf/a"];
        let others = ["http://hub.test:81/hf/a", "https://hub.test:444/hf/a", "http://hub.test.example/hf/a", "/hf/a"];
        assert_eq!(same.map(|url| is_on_server(url, "http://hub.test/hf")), [true; 3]);
        assert_eq!(others.map(|url| is_on_server(url, "http://hub.test/hf")), [false; 4]);
        assert!(!is_on_server("http://hub.test/a", "https://hub.test"));
    }
}
