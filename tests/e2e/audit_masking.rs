//! The audit log hides secrets, and nothing else.

use berth_client::{Acquire, AuditQuery, NewSecret};

use crate::support::*;

#[tokio::test]
async fn a_setting_stays_in_a_commands_text_and_a_secret_does_not() {
    let config = "[templates.default]\nimage = 'berth-test-busybox'\nallow = ['*.berth.test']";
    let service = Service::with(config).await;
    let client = service.client();
    client.set_secret(NewSecret::new("STORED", "greengage", "api.berth.test")).await.unwrap();
    let variables = Acquire::new("ada").env("DIR", "/workspace").env("DB_PASSWORD", "quince");
    let sandbox = client.acquire(variables).await.unwrap();
    sh(&sandbox, "rm -rf /workspace/old; : quince greengage").await;

    let query = AuditQuery::new().contains("rm -rf");
    let records = async || client.audit(&query, 1, None).await.unwrap().records;
    until("it is recorded", async || !records().await.is_empty()).await;
    assert_eq!(records().await[0].detail, "rm -rf /workspace/old; : *** ***");
}
