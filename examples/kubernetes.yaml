# An elastic job on Kubernetes. The image needs Shoal, s3fs and train.py. Make the secrets first:
#
#     kubectl create secret generic train-key --from-literal=key="$(openssl rand -hex 32)"
#     kubectl create secret generic train-storage \
#       --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#     kubectl apply -f examples/kubernetes.yaml
#
# To resize, change the Job's parallelism. When it has completed, delete all three objects.
apiVersion: v1
kind: Service
metadata:
  name: train-coordinator
spec:
  selector:
    app: train-coordinator
  ports:
    - port: 29400
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: train-coordinator
spec:
  replicas: 1
  # There must never be two.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: train-coordinator
  template:
    metadata:
      labels:
        app: train-coordinator
    spec:
      # The key belongs to root and this group, which the image's user is added to.
      securityContext: { fsGroup: 2000 }
      containers:
        - name: coordinator
          image: train:latest
          command:
            - shoal
            - coordinator
            - --key-file=/secret/key
            - --min-np=8
            - --state-dir=s3://bucket/train
            - --linger=86400
          envFrom:
            - secretRef: { name: train-storage }
          volumeMounts:
            - { name: key, mountPath: /secret }
      volumes:
        - name: key
          secret: { secretName: train-key, defaultMode: 0440 }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  parallelism: 4
  backoffLimit: 6
  # A pod that was drained or preempted has not failed. With 74, its last steps were not saved.
  podFailurePolicy:
    rules:
      - action: Ignore
        onExitCodes: { operator: In, values: [74, 75] }
      - action: Ignore
        onPodConditions:
          - { type: DisruptionTarget, status: "True" }
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 30
      securityContext: { fsGroup: 2000 }
      containers:
        - name: node
          image: train:latest
          command:
            - launch
            - --join=train-coordinator
            - --key-file=/secret/key
            - --num-proc=8
            - --state-dir=s3://bucket/train
            - --grace-period=25
            - python
            - train.py
          envFrom:
            - secretRef: { name: train-storage }
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: key, mountPath: /secret }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: key
          secret: { secretName: train-key, defaultMode: 0440 }
        # NCCL and DataLoader's processes need more than a container's 64 MiB.
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 16Gi }
