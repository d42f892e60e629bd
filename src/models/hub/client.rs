//! Requests to the hub. Redirects are followed here, so that the token goes to the hub's own origin and to no other.

use url::Url;

use super::{Hub, variable};

const MAX_REDIRECTS: usize = 10;

pub struct Download {
    pub response: ureq::Response,
    /// What the hub calls the contents. A server that it redirects to may have another name for them.
    pub etag: Option<String>,
}

impl Hub {
    /// Gets the path with these parts, or says why not.
    pub(super) fn get<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Result<Download, String> {
        const INVALID: &str = "the hub's endpoint is not a web address";
        let mut url = Url::parse(&self.endpoint).map_err(|_| INVALID)?;
        url.path_segments_mut().map_err(|()| INVALID)?.pop_if_empty().extend(parts);
        let origin = url.origin();
        let mut etag = None;
        for _ in 0..=MAX_REDIRECTS {
            let is_own = url.origin() == origin;
            let response = self.request(&url, self.token.as_deref().filter(|_| is_own))?;
            if is_own {
                etag = response.header("x-linked-etag").or(response.header("etag")).map(String::from);
            }
            if response.status() == 200 {
                return Ok(Download { response, etag });
            }
            let next = response.header("location").and_then(|location| url.join(location).ok());
            url = next
                .filter(|next| next.scheme() == "https" || next.scheme() == url.scheme())
                .ok_or_else(|| format!("the hub answered {} with no safe place to go", response.status()))?;
        }
        Err(format!("the hub redirected more than {MAX_REDIRECTS} times"))
    }

    fn request(&self, url: &Url, token: Option<&str>) -> Result<ureq::Response, String> {
        // A message names only the host, since an address may hold a signature.
        let host = url.host_str().unwrap_or_default();
        let agent = ureq::builder()
            .redirects(0)
            // Without TLS, a proxy would see the token.
            .try_proxy_from_env(url.scheme() == "https" && !bypasses_proxy(host))
            .timeout_connect(self.timeout)
            .timeout_read(self.timeout)
            .user_agent(concat!("markstep/", env!("CARGO_PKG_VERSION")));
        let mut request = agent.build().request_url("GET", url);
        if let Some(token) = token {
            // The client's own complaint would quote it.
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err("the token has a character that no token has".into());
            }
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        request.call().map_err(|error| match error {
            ureq::Error::Status(status @ (401 | 403), _) => {
                let advice = if token.is_some() { "the token gives no access to it" } else { "set HF_TOKEN" };
                format!(
                    "{host} answered {status}. Check the name; if the model is private or gated, {advice}"
                )
            }
            ureq::Error::Status(404, _) => format!("{host} does not have it"),
            ureq::Error::Status(status, _) => format!("{host} answered {status}"),
            ureq::Error::Transport(failure) => {
                let cause =
                    std::error::Error::source(&failure).map(|cause| format!(": {cause}")).unwrap_or_default();
                format!("cannot reach {host}: {}{cause}", failure.kind())
            }
        })
    }
}

/// By `NO_PROXY`, which ureq does not read.
fn bypasses_proxy(host: &str) -> bool {
    let exceptions = variable("no_proxy").or_else(|| variable("NO_PROXY")).unwrap_or_default();
    let mut domains = exceptions.split(',').map(|domain| domain.trim().trim_start_matches('.'));
    domains.any(|domain| domain == "*" || domain == host || host.ends_with(&format!(".{domain}")))
}
