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
  # An agent exits with 0 only if the whole job has succeeded. A pod that came later would wait.
  successPolicy:
    rules: [{succeededCount: 1}]
  podFailurePolicy:
    rules:
      # Eviction or preemption. A new pod takes the host's place, and no restart is spent.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # The node's devices were refused (2), or the agent was signalled. A new pod is worth a try.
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
          image: your-training-image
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
          resources:
            limits: {google.com/tpu: 4}
