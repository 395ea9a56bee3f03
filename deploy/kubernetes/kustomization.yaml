# One site's worker. Put its folder of certificates here as ./certs, and its variables as ./worker.env.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - worker.yaml
  - network.yaml
  - state.yaml
configMapGenerator:
  - name: fedexec-settings
    envs: [worker.env]
secretGenerator:
  - name: fedexec-certs
    files:
      - certs/ca.pem
      - certs/cert.pem
      - certs/key.pem
      # Once the authority has sent a list of revocations:
      # - certs/crl.pem
images:
  # Add newName, with the registry that you pushed the image to.
  - name: fedexec
    newTag: 0.3.0
