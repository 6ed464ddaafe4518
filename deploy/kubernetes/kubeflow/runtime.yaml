# A runtime for Kubeflow Trainer v2, whose TrainJobs go on after a crash or an eviction.
# Each namespace that uses it needs deploy/kubernetes/coordinator.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: meshcoord
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    # Trainer then sets torchrun's PET_* variables, which meshrun reads too.
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # As in cpu-job.yaml, but with no spare.
              backoffLimitPerIndex: 4
              maxFailedIndexes: 0
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  - action: FailIndex
                    onExitCodes: {containerName: node, operator: NotIn, values: [2, 137, 143]}
              template:
                spec:
                  restartPolicy: Never
                  enableServiceLinks: false
                  terminationGracePeriodSeconds: 330
                  containers:
                    - name: node
                      # From deploy/docker/training.Dockerfile, in which `torchrun` is meshrun.
                      image: localhost/meshcoord-training:dev
                      # A TrainJob replaces the command, so the flags are variables.
                      env:
                        - {name: MESHCOORD_COORDINATOR, value: "meshcoord:29400"}
                        - {name: MESHCOORD_MAX_RESTARTS, value: "3"}
                        - {name: MESHCOORD_JOIN_TIMEOUT, value: "7200"}
                        - {name: MESHCOORD_SHUTDOWN_TIMEOUT, value: "300"}
                        - name: MESHCOORD_TOKEN
                          valueFrom:
                            secretKeyRef: {name: meshcoord-token, key: token}
                        - name: POD_NAMESPACE
                          valueFrom:
                            fieldRef: {fieldPath: metadata.namespace}
                        - name: JOB_UID
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
                        # The job is named after the TrainJob, as its JobSet is.
                        - name: TRAINJOB_NAME
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}
                        - {name: MESHCOORD_JOB, value: $(TRAINJOB_NAME).$(POD_NAMESPACE)}
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: shm
                      emptyDir: {medium: Memory}
