# Four hosts of eight GPUs, and a spare.
apiVersion: batch/v1
kind: Job
metadata:
  name: gpt
spec:
  completionMode: Indexed
  completions: 5
  parallelism: 5
  # A pod that keeps landing on a sick node uses up its own tries, and the spare takes its place.
  backoffLimitPerIndex: 4
  maxFailedIndexes: 1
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
      restartPolicy: Never
      enableServiceLinks: false
      # A little longer than --shutdown-timeout, so that a checkpoint can be finished.
      terminationGracePeriodSeconds: 330
      containers:
        - name: train
          image: your-training-image
          command: [meshrun]
          args:
            - --coordinator=meshcoord:29400
            - --device=cuda  # A node that shows no GPU is refused.
            - --nnodes=4
            - --spares=1
            - --mesh=dp=-1,tp=8
            - --max-restarts=10
            - --join-timeout=7200  # Nodes may have to be made, and images pulled.
            - --shutdown-timeout=300
            - train.py
          env:
            - name: MESHCOORD_TOKEN
              valueFrom:
                secretKeyRef: {name: meshcoord-token, key: token}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
