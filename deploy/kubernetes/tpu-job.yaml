# JAX on a v5e slice of four hosts, on GKE. GKE sets the TPU variables for an indexed Job that has
# a headless Service.
apiVersion: v1
kind: Service
metadata:
  name: jax-gpt
spec:
  clusterIP: None
  selector: {job-name: jax-gpt}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: jax-gpt
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # A slice only works whole, so it can't do without any index.
  backoffLimitPerIndex: 4
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      # Eviction or preemption. A new pod takes the host's place, and no restart is spent.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # The node was refused (2), or the agent was signalled. A new pod is worth a try.
      - action: Count
        onExitCodes: {containerName: train, operator: In, values: [2, 137, 143]}
      # If the job has failed or was stopped, every pod ends like this, and so the Job fails.
      - action: FailIndex
        onExitCodes: {containerName: train, operator: NotIn, values: [2, 137, 143]}
  template:
    spec:
      subdomain: jax-gpt
      restartPolicy: Never
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 4x4
      # Each node pool is one slice, and there may be several of this shape.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: cloud.google.com/gke-nodepool
              labelSelector:
                matchLabels: {job-name: jax-gpt}
      containers:
        - name: train
          image: localhost/meshcoord-training:dev  # From deploy/docker/training.Dockerfile.
          command: [meshrun]
          args:
            - --coordinator=meshcoord:29400
            - --runtime=jax
            - --device=tpu
            - --mesh=dp=-1,tp=4
            - --max-restarts=10
            - --join-timeout=7200  # Nodes may have to be made, and images pulled.
            - --shutdown-timeout=300
            - train.py
          env:
            - name: MESHCOORD_TOKEN
              valueFrom:
                secretKeyRef: {name: meshcoord-token, key: token}
            # These tell this Job from any other of its name.
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
          resources:
            requests: {cpu: "64", memory: 128Gi}
            limits: {google.com/tpu: 4}
