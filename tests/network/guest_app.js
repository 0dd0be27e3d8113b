// Servers for the ingress tests. Node is in the base template.
const crypto = require("crypto");
const fs = require("fs");
const http = require("http");
const https = require("https");

let held;

function serve(request, response) {
  if (request.url === "/echo") return request.pipe(response);
  if (request.url === "/stream") {
    held = response.on("close", () => fs.writeFileSync("/tmp/closed", ""));
    return response.write("first\n");
  }
  if (request.url === "/more") held.write("second\n");
  if (request.url === "/cut") return response.write("half", () => request.socket.destroy());
  if (request.url === "/garbage") return request.socket.end("not HTTP\r\n\r\n");
  response.setHeader("Set-Cookie", ["a=1", "b=2"]);
  response.end(JSON.stringify({ url: request.url, headers: request.headers }));
}

function upgrade(request, socket) {
  if (request.url !== "/socket") return socket.end("HTTP/1.1 404 No\r\nContent-Length: 2\r\n\r\nno");
  const key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  const accept = crypto.createHash("sha1").update(key).digest("base64");
  const head = `HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n`;
  socket.write(`${head}Sec-WebSocket-Accept: ${accept}\r\n\r\n\x81\x05hello`, "latin1");
  socket.on("error", () => {});
  socket.on("data", (frame) => {
    const text = frame.subarray(6).map((byte, at) => byte ^ frame[2 + (at % 4)]);
    socket.write(Buffer.concat([Buffer.from([frame[0], text.length]), text]));
  });
}

const pem = fs.readFileSync("/tmp/server.pem");
const servers = [
  [http.createServer(serve), 8000, "127.0.0.1"],
  [http.createServer(serve), 8001, "::1"],
  [http.createServer(serve), 8002, "0.0.0.0"],
  [http.createServer(serve), 49999, "127.0.0.1"],
  [https.createServer({ key: pem, cert: pem }, serve), 8443, "127.0.0.1"],
];
const listening = servers.map(
  ([server, ...place]) => new Promise((done) => server.on("upgrade", upgrade).listen(...place, done)),
);
Promise.all(listening).then(() => fs.writeFileSync("/tmp/ready", ""));
