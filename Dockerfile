# docker build -t fused-softmax .
# docker run [--gpus all] fused-softmax [test | bench | demo]
# PyTorch's wheel brings the CUDA libraries. The full image has the C compiler that Triton and
# torch.compile need, and make. The version is that of .python-version.
FROM python:3.14-trixie
WORKDIR /fused-softmax
COPY . .
RUN make lint
ENTRYPOINT ["make"]
CMD ["test"]
