apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: meshcoord-etcd
spec:
  replicas: 3
  serviceName: meshcoord-etcd
  # No member is ready until most of them have started.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: meshcoord-etcd}
  template:
    metadata:
      labels: {app: meshcoord-etcd}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: meshcoord-etcd}
      containers:
        - name: etcd
          image: localhost/meshcoord-etcd:dev  # From deploy/docker/etcd.Dockerfile.
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --advertise-client-urls=http://$(POD_NAME).meshcoord-etcd:2379
            - --initial-advertise-peer-urls=http://$(POD_NAME).meshcoord-etcd:2380
            - "--initial-cluster=\
              meshcoord-etcd-0=http://meshcoord-etcd-0.meshcoord-etcd:2380,\
              meshcoord-etcd-1=http://meshcoord-etcd-1.meshcoord-etcd:2380,\
              meshcoord-etcd-2=http://meshcoord-etcd-2.meshcoord-etcd:2380"
            - --auto-compaction-retention=1h
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          readinessProbe:
            httpGet: {port: 2379, path: /health}
            periodSeconds: 2
            timeoutSeconds: 3
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: meshcoord-etcd
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: meshcoord-etcd}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: meshcoord-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: meshcoord-etcd}
---
# This etcd asks for no password, and whoever can write to it controls every job.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: meshcoord-etcd
spec:
  podSelector:
    matchLabels: {app: meshcoord-etcd}
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: app, operator: In, values: [meshcoord, meshcoord-etcd]}]
