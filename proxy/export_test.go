package proxy

// ListenOn is Listen on a given network.
var ListenOn = listen
