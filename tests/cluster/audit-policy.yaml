# The API server records each call of the deployed service, so that they can be counted.
apiVersion: audit.k8s.io/v1
kind: Policy
rules:
  - level: Metadata
    users: ["system:serviceaccount:berth:berth"]
    omitStages: [ResponseStarted, ResponseComplete]
