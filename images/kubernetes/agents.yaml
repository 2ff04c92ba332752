apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-agents
  namespace: berth
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: berth-agents}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth-agents}
    spec:
      # It reaches sandboxes only through the service.
      automountServiceAccountToken: false
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: berth-agents}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agents
          image: berth-agent
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - serve
            - --config=/etc/berth/agent.toml
            - --model=$(BERTH_MODEL)
            - --listen=0.0.0.0:7422
          env:
            - {name: BERTH_URL, value: "http://berth:7420"}
            - {name: BERTH_TOKEN_FILE, value: /etc/berth-token/token}
          envFrom:
            - secretRef: {name: berth-agents}
          ports:
            - {name: grpc, containerPort: 7422}
          startupProbe:
            grpc: {port: 7422}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            grpc: {port: 7422}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: 7422}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/berth, readOnly: true}
            - {name: token, mountPath: /etc/berth-token, readOnly: true}
            - {name: home, mountPath: /home/agent}
      volumes:
        - name: config
          configMap: {name: berth-agents}
        - name: token
          secret:
            secretName: berth-identity
            defaultMode: 288 # 0440
            items: [{key: token, path: token}]
        - name: home
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-agents
  namespace: berth
spec:
  selector: {app.kubernetes.io/name: berth-agents}
  ports:
    - {name: grpc, port: 7422, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-agents
  namespace: berth
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth-agents}
