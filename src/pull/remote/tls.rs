//! TLS under the HTTP client.
//!
//! ureq has a connector of its own, but takes no verifier. Private registries often present the very certificate that
//! users are told to trust, marked as an authority by `openssl req -x509`. Docker and curl accept that, and rustls
//! alone does not.

use std::fmt;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme, StreamOwned};
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout};
use ureq::unversioned::transport::{Transport, TransportAdapter};

use crate::request::variables;

/// Where Debian, Red Hat and SUSE keep the system's authorities.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

type Config = Result<Arc<ClientConfig>, rustls::Error>;

static CHECKING: LazyLock<Config> = LazyLock::new(|| config(true));
static UNCHECKED: LazyLock<Config> = LazyLock::new(|| config(false));

fn config(checks: bool) -> Config {
    // This reads `SSL_CERT_FILE` and `SSL_CERT_DIR` in place of the system's store. A site's authority is meant as
    // an addition, since a registry may send us on to public storage.
    let mut trusted = rustls_native_certs::load_native_certs().certs;
    let bundle = SYSTEM_BUNDLES.into_iter().map(Path::new).find(|bundle| bundle.exists());
    if ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| variables::unprefixed(name).is_some()) {
        trusted.extend(rustls_native_certs::load_certs_from_paths(bundle, None).certs);
    }
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds with nothing more than a C compiler"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
    let verifier = Verifier { chains: chains.map_err(|_| CertificateError::UnknownIssuer)?, trusted, checks };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth()))
}

#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
    checks: bool,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.checks {
            return Ok(ServerCertVerified::assertion());
        }
        match self.chains.verify_server_cert(presented, intermediates, name, ocsp, now) {
            // The dates are checked before this error is given, and the name is not.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(cause)))
                if cause.to_string() == "CaUsedAsEndEntity" =>
            {
                if !self.trusted.iter().any(|trusted| trusted[..] == presented[..]) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                verify_server_name(&ParsedCertificate::try_from(presented)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

#[derive(Clone, Debug, Default)]
pub struct TlsConnector {
    /// `HOST[:PORT]` that `registries.conf` calls insecure. The hosts that it sends us on to are checked.
    pub unchecked_host: Option<String>,
}

impl<In: Transport> Connector<In> for TlsConnector {
    type Out = Box<dyn Transport>;

    fn connect(&self, details: &ConnectionDetails, chained: Option<In>) -> Result<Option<Self::Out>, ureq::Error> {
        let transport: Box<dyn Transport> = Box::new(chained.ok_or(ureq::Error::ConnectionFailed)?);
        if !details.needs_tls() {
            return Ok(Some(transport));
        }
        let host = details.uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let name = ServerName::try_from(host).map_err(|_| ureq::Error::HostNotFound)?;
        let is_unchecked = self.unchecked_host.as_deref() == Some(super::url::authority(details.uri));
        let config = if is_unchecked { UNCHECKED.clone() } else { CHECKING.clone() };
        let mut connection = ClientConnection::new(config?, name)?;
        let mut socket = TransportAdapter::new(transport, details.current_time.clone());
        socket.set_timeout(details.timeout);
        connection.complete_io(&mut socket)?;
        let buffers = LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(Box::new(Encrypted { buffers, stream: StreamOwned::new(connection, socket) })))
    }
}

struct Encrypted {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl fmt::Debug for Encrypted {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("TLS")
    }
}

impl Transport for Encrypted {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        Ok(self.stream.write_all(&self.buffers.output()[..amount])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        let count = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(count);
        Ok(count > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}
