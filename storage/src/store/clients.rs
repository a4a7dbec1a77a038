//! Builds a client for each bucket and set of options, and keeps it for the sake of the tokens that it holds.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{Result, plan_datafusion_err};
use object_store::aws::{AmazonS3Builder, AwsCredential, S3CopyIfNotExists};
use object_store::azure::{AzureCredential, MicrosoftAzureBuilder};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::http::HttpBuilder;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig, StaticCredentialProvider};
use quick_cache::sync::Cache;

use super::options::StoreOptions;
use super::settings::{Environment, Settings};
use super::transport::{Network, Transport};
use crate::access::Guard;
use crate::location::{Remote, Service};
use crate::secrets;

const MOST_CLIENTS: usize = 1024;
/// A lone 503 should cost less than a round trip. Real throttling soon reaches the longest pause.
const BACKOFF: BackoffConfig =
    BackoffConfig { init_backoff: Duration::from_millis(10), max_backoff: Duration::from_secs(2), base: 4.0 };
const MOST_RETRIES: usize = 200;

pub struct Client {
    pub objects: Arc<dyn ObjectStore>,
    pub is_anonymous: bool,
    /// Tells apart buckets of one name at two endpoints, and one bucket as two users see it.
    pub identity: u64,
    pub secrets: Vec<String>,
}

pub struct Clients {
    environment: Environment,
    network: Arc<Network>,
    built: Cache<(String, Arc<StoreOptions>), Arc<Client>>,
}

impl fmt::Debug for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clients").field("built", &self.built.len()).finish_non_exhaustive()
    }
}

impl Clients {
    pub fn new(environment: Environment, guard: &Guard) -> Clients {
        let network = Arc::new(Network::new(guard.follows_redirects()));
        Clients { environment, network, built: Cache::new(MOST_CLIENTS) }
    }

    pub fn get(&self, remote: Remote, options: &Arc<StoreOptions>, guard: &Guard) -> Result<Arc<Client>> {
        let key = (remote.root.to_owned(), Arc::clone(options));
        self.built.get_or_insert_with(&key, || {
            options.check(remote, guard, self.environment.azure_account().as_deref())?;
            let settings = Settings::new(remote, options, &self.environment)?;
            let secrets = settings.secrets();
            let retry =
                RetryConfig { backoff: BACKOFF, max_retries: MOST_RETRIES, retry_timeout: options.retry_time() };
            let objects = build(remote, &settings, retry, Transport::new(Arc::clone(&self.network), &settings))
                .map_err(|cause| {
                    let cause = secrets::hide(&cause.to_string(), &secrets);
                    // What a parser quotes is a part of a key.
                    plan_datafusion_err!("cannot use {}: {}", remote.root, cause.split('"').next().unwrap_or_default())
                })?;
            // The same in every process, so that a restarted coordinator recognises its stages.
            let identity = BuildHasherDefault::<DefaultHasher>::default().hash_one(&key);
            Ok(Arc::new(Client { objects, is_anonymous: settings.is_anonymous, identity, secrets }))
        })
    }
}

/// An anonymous client is also given blank credentials, so that it has no provider that could go looking for some.
fn build(
    remote: Remote,
    settings: &Settings,
    retry: RetryConfig,
    transport: Transport,
) -> object_store::Result<Arc<dyn ObjectStore>> {
    // An endpoint that is written with http:// is meant so, unless a setting forbids it.
    let options = ClientOptions::new().with_allow_http(true);
    let bucket = remote.authority.split('@').next().unwrap_or_default();
    Ok(match remote.service {
        Service::S3 => {
            let builder = AmazonS3Builder::new()
                .with_copy_if_not_exists(S3CopyIfNotExists::Multipart)
                .with_client_options(options);
            let mut builder = configure(builder, settings, AmazonS3Builder::with_config)?.with_bucket_name(bucket);
            if settings.is_anonymous {
                let blank = AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
                builder = builder.with_skip_signature(true).with_credentials(fixed(blank));
            }
            Arc::new(builder.with_retry(retry).with_http_connector(transport).build()?)
        }
        Service::Gcs => {
            let builder = GoogleCloudStorageBuilder::new().with_client_options(options);
            let mut builder = configure(builder, settings, GoogleCloudStorageBuilder::with_config)?;
            if settings.is_anonymous {
                let blank = GcpCredential { bearer: String::new() };
                builder = builder.with_skip_signature(true).with_credentials(fixed(blank));
            }
            Arc::new(builder.with_bucket_name(bucket).with_retry(retry).with_http_connector(transport).build()?)
        }
        Service::Azure => {
            let builder = MicrosoftAzureBuilder::new().with_client_options(options);
            let mut builder = configure(builder, settings, MicrosoftAzureBuilder::with_config)?;
            if settings.is_anonymous {
                let blank = AzureCredential::SASToken(Vec::new());
                builder = builder.with_skip_signature(true).with_credentials(fixed(blank));
            }
            Arc::new(builder.with_container_name(bucket).with_retry(retry).with_http_connector(transport).build()?)
        }
        Service::Http => {
            let builder = HttpBuilder::new().with_url(remote.root).with_client_options(options);
            Arc::new(builder.with_retry(retry).with_http_connector(transport).build()?)
        }
    })
}

fn configure<Builder, Key: FromStr<Err = object_store::Error>>(
    builder: Builder,
    settings: &Settings,
    set: fn(Builder, Key, String) -> Builder,
) -> object_store::Result<Builder> {
    settings.values.iter().try_fold(builder, |builder, (key, value)| Ok(set(builder, key.parse()?, value.clone())))
}

fn fixed<T>(credential: T) -> Arc<StaticCredentialProvider<T>> {
    Arc::new(StaticCredentialProvider::new(credential))
}
