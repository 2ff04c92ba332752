apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth
  namespace: berth
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: berth}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth}
      annotations:
        berth.guest-image: berth-service
    spec:
      serviceAccountName: berth
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: berth}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: berth-service
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --config=/etc/berth/berth.toml
            - --data-dir=/var/lib/berth
            - --listen=0.0.0.0:7420
          env:
            - name: BERTH_GUEST_IMAGE
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['berth.guest-image']"}
            # So that its test pod can try to reach it.
            - name: BERTH_POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # For `kubectl exec deploy/berth -- berth ...`.
            - {name: BERTH_URL, value: "http://127.0.0.1:7420"}
            - {name: BERTH_TOKEN_FILE, value: /etc/berth-identity/token}
          envFrom:
            - secretRef: {name: berth-storage}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: previews, containerPort: 7424}
          # It listens only once it has tested the NetworkPolicy, which may have to wait for a node.
          startupProbe:
            grpc: {port: 7420}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 7420}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: 7420}
            timeoutSeconds: 5
          # So that the Service has stopped sending it connections before it stops taking them.
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/berth, readOnly: true}
            - {name: identity, mountPath: /etc/berth-identity, readOnly: true}
            - {name: journal, mountPath: /var/lib/berth}
      volumes:
        - name: config
          configMap: {name: berth}
        - name: identity
          secret: {secretName: berth-identity, defaultMode: 288} # 0440
        - name: journal
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: berth
  namespace: berth
spec:
  selector: {app.kubernetes.io/name: berth}
  ports:
    - {name: grpc, port: 7420, appProtocol: kubernetes.io/h2c}
    - {name: previews, port: 7424, appProtocol: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth
  namespace: berth
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth}
