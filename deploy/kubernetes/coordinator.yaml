# Two coordinators on an etcd of yours. The Service leads to either, and the one that stands by
# points callers to the other's pod. Make the Secret first:
#   kubectl create secret generic meshcoord-token --from-literal=token=$(coordinator token)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: meshcoord
spec:
  replicas: 2
  selector:
    matchLabels: {app: meshcoord}
  template:
    metadata:
      labels: {app: meshcoord}
    spec:
      # Kubernetes would otherwise set MESHCOORD_* variables for the Service.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: meshcoord}
      containers:
        - name: coordinator
          image: meshcoord  # From deploy/docker/Dockerfile.
          args:
            - serve
            - --listen=0.0.0.0:29400
            - --advertise=[$(POD_IP)]
            - --store=etcd://etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379/meshcoord
            - --token-file=/run/meshcoord/token
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: 29400}
          # A follower counts as ready too, or no rolling update could finish.
          readinessProbe:
            grpc: {port: 29400}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 29400}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/meshcoord, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: meshcoord-token, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: meshcoord
spec:
  selector: {app: meshcoord}
  ports:
    - {name: grpc, port: 29400}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: meshcoord
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: meshcoord}
