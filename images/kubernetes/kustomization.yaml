# Both services, with two replicas each. See docs/kubernetes.md for the three Secrets that they need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - namespaces.yaml
  - rbac.yaml
  - service.yaml
  - agents.yaml

configMapGenerator:
  - name: berth
    namespace: berth
    files: [berth.toml]
  - name: berth-agents
    namespace: berth
    files: [agent.toml]

configurations:
  - image-fields.yaml
