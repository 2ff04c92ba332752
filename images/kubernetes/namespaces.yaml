apiVersion: v1
kind: Namespace
metadata:
  name: berth
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Keep nothing else here, least of all a Secret: the service may run any baseline pod in it.
apiVersion: v1
kind: Namespace
metadata:
  name: berth-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
# A sandbox's traffic goes through its link, so its pod needs no network at all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
  namespace: berth-sandboxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
