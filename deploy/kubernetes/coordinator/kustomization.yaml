# One coordinator on SQLite, and its token:
#   kubectl apply -k deploy/kubernetes/coordinator
#   kubectl exec deploy/meshcoord -- coordinator status
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [coordinator.yaml, token.yaml]
configMapGenerator:
  - name: meshcoord-make-token
    files: [make_token.py]
