apiVersion: apps/v1
kind: Deployment
metadata:
  name: meshcoord
spec:
  replicas: 1
  # Only one coordinator can have a SQLite file open. Workers train on in the gap.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: meshcoord}
  template:
    metadata:
      labels: {app: meshcoord}
      annotations: {kubectl.kubernetes.io/default-container: coordinator}
    spec:
      # Kubernetes would otherwise set MESHCOORD_* variables for the Service.
      enableServiceLinks: false
      serviceAccountName: meshcoord
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: make-token
          image: localhost/meshcoord:dev
          command: [python, /scripts/make_token.py, meshcoord-token]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: scripts, mountPath: /scripts}
            - {name: account, mountPath: /account}
      containers:
        - name: coordinator
          image: localhost/meshcoord:dev  # From deploy/docker/Dockerfile.
          args:
            - serve
            - --listen=0.0.0.0:29400
            - --http=0.0.0.0:29401
            - --store=sqlite:/data/jobs.db
          env:
            # As a variable, it also serves the commands that you run with `kubectl exec`.
            - name: MESHCOORD_TOKEN
              valueFrom:
                secretKeyRef: {name: meshcoord-token, key: token}
          ports:
            - {name: grpc, containerPort: 29400}
            - {name: http, containerPort: 29401}
          # It is ready once it has reached its store, so a rollout with a wrong one stalls.
          readinessProbe:
            grpc: {port: 29400, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 29400}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources:
            # Give it a whole CPU for a thousand hosts.
            requests: {cpu: 250m, memory: 512Mi}
          securityContext: *confined
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: meshcoord}
        - name: scripts
          configMap: {name: meshcoord-make-token}
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 600}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: meshcoord
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: meshcoord
spec:
  selector: {app: meshcoord}
  ports:
    - {name: grpc, port: 29400}
