# Two coordinators on three members of etcd, in place of one on SQLite:
#   kubectl apply -k deploy/kubernetes/high-availability
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../coordinator, disruption-budget.yaml, etcd.yaml]
patches:
  - path: coordinator.patch.yaml
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: meshcoord}
