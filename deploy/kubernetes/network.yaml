# For coordinators outside the cluster, make this a LoadBalancer that passes TLS through.
apiVersion: v1
kind: Service
metadata:
  name: fedexec-worker
spec:
  selector:
    app.kubernetes.io/name: fedexec-worker
  ports:
    - {name: grpc, port: 8470, targetPort: grpc}
---
# The worker opens no connection of its own, and only the namespace "monitoring" sees its metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fedexec-worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: fedexec-worker
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: grpc
    - ports:
        - port: metrics
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
