//! Real MinIO and Azurite on loopback ports, with a bucket named `lake`.

use std::path::Path;
use std::sync::Arc;

use collet_storage::{Access, Config, Environment, Storage};
use collet_tpch::proxy::{Conditions, Proxy};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Process, ReservedPort, Sandbox, eventually, in_time};

pub const S3_USER: &str = "hush-user";
pub const S3_PASSWORD: &str = "hush-password";
/// "hush-azure-key" in Base64, and a signature made with it that lets anything be done to the account `collet`.
pub const AZURE_KEY: &str = "aHVzaC1henVyZS1rZXk=";
pub const AZURE_SAS: &str = "sv=2019-12-12&ss=b&srt=sco&sp=rwdlac&se=2099-01-01T00%3A00%3A00Z&\
                             sig=Lrw1ZwRdL%2BAS958HwiX0BnBjqwgWD09yBKPQN4wh%2Fvw%3D";

/// A store, and the environment in which a process reaches it.
pub struct Server {
    pub variables: Vec<(&'static str, String)>,
    pub endpoint: String,
    storage: Arc<Storage>,
    _process: Process,
}

impl Server {
    /// All requests go through the proxy, which at first only counts them.
    pub async fn minio(sandbox: &Sandbox) -> (Server, Proxy) {
        let (port, folder) = (ReservedPort::new(), sandbox.path("minio"));
        std::fs::create_dir_all(folder.join("lake")).unwrap();
        let mut command =
            sandbox.command(program("COLLET_TEST_MINIO", "https://min.io, or conda-forge's minio-server"));
        command.args(["server", "--address", &port.address]).arg(&folder).env("HOME", sandbox.path(""));
        command.envs([("MINIO_ROOT_USER", S3_USER), ("MINIO_ROOT_PASSWORD", S3_PASSWORD)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        let process = Process::spawn(command, "minio");
        until_answered(&port.address, "GET /minio/health/cluster", "200").await;
        let proxy = Proxy::start(([127, 0, 0, 1], 0).into(), port.address.parse().unwrap(), Conditions::IDEAL).unwrap();
        let keys = [("AWS_ACCESS_KEY_ID", S3_USER), ("AWS_SECRET_ACCESS_KEY", S3_PASSWORD)];
        (Server::new(process, "AWS_ENDPOINT_URL", format!("http://{}", proxy.address), keys), proxy)
    }

    pub async fn azurite(sandbox: &Sandbox) -> Server {
        let port = ReservedPort::new();
        let mut command = sandbox.command(program("COLLET_TEST_AZURITE", "azurite-blob, from `npm install azurite`"));
        command.args(["--blobHost", "127.0.0.1", "--blobPort", port.address.rsplit(':').next().unwrap()]);
        command.args(["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]);
        command.env("AZURITE_ACCOUNTS", format!("collet:{AZURE_KEY}"));
        let process = Process::spawn(command, "azurite");
        until_answered(&port.address, &format!("PUT /collet/lake?restype=container&{AZURE_SAS}"), "201").await;
        let keys = [("AZURE_STORAGE_ACCOUNT_NAME", "collet"), ("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY)];
        Server::new(process, "AZURE_STORAGE_ENDPOINT", format!("http://{}/collet", port.address), keys)
    }

    fn new(process: Process, variable: &'static str, endpoint: String, keys: [(&'static str, &str); 2]) -> Server {
        let mut variables = Vec::from(keys.map(|(name, value)| (name, value.to_owned())));
        variables.push((variable, endpoint.clone()));
        let owned = variables.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        let environment = Environment { variables: owned, instance_credentials: false };
        let storage = Storage::with_config(Access::Anywhere, Config { environment, ..Config::default() }).unwrap();
        Server { variables, endpoint, storage, _process: process }
    }

    pub async fn put(&self, url: &str, bytes: impl Into<Vec<u8>>) {
        let (objects, key) = self.storage.locate(url).unwrap();
        in_time(url, objects.put(&key, bytes.into().into())).await.unwrap();
    }

    pub async fn delete(&self, url: &str) {
        let (objects, key) = self.storage.locate(url).unwrap();
        objects.delete(&key).await.unwrap();
    }

    pub async fn keys(&self, url: &str) -> Vec<String> {
        let (objects, key) = self.storage.locate(url).unwrap();
        objects.list(Some(&key)).map_ok(|file| file.location.to_string()).try_collect().await.unwrap()
    }

    /// Copies a folder of tables.
    pub async fn upload(&self, folder: &Path, url: &str) {
        for table in std::fs::read_dir(folder).unwrap() {
            for file in std::fs::read_dir(table.unwrap().path()).unwrap() {
                let path = file.unwrap().path();
                let name = path.strip_prefix(folder).unwrap().display();
                self.put(&format!("{url}/{name}"), std::fs::read(&path).unwrap()).await;
            }
        }
    }
}

fn program(variable: &str, source: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| {
        panic!("run the tests through scripts/with-test-env, or set {variable} to the path of the server ({source})")
    })
}

async fn until_answered(address: &str, request: &str, status: &str) {
    eventually(request, async || {
        let (mut stream, mut response) = (TcpStream::connect(address).await.ok()?, String::new());
        let head = format!("{request} HTTP/1.1\r\nHost: {address}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        stream.write_all(head.as_bytes()).await.ok()?;
        stream.read_to_string(&mut response).await.ok()?;
        (response.split(' ').nth(1) == Some(status)).then_some(())
    })
    .await;
}
