# The manifests as an operator would adapt them, here for a cluster with no registry and no DNS.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../images/kubernetes

images:
  - {name: berth-service, newName: berth-test-service}
  - {name: berth-agent, newName: berth-test-agent}

configMapGenerator:
  - name: berth
    namespace: berth
    behavior: replace
    files: [berth.toml]

patches:
  - target: {kind: Service, name: berth}
    patch: '[{"op": "add", "path": "/spec/clusterIP", "value": "10.96.0.20"}]'
  - target: {kind: Service, name: berth-agents}
    patch: '[{"op": "add", "path": "/spec/clusterIP", "value": "10.96.0.22"}]'
  - target: {kind: Deployment, name: berth-agents}
    patch: '[{"op": "add", "path": "/spec/template/spec/hostAliases", "value": [{"ip": "10.96.0.20", "hostnames": ["berth"]}]}]'
